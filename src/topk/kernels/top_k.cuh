// The exact top k of each row, by one block a row. A row takes the first way that it can:
//
// - One of at most k scores is listed.
// - One that fits in the block's registers is searched there.
// - A longer one is read once, for the scores that reach a threshold guessed from a sample. If they
//   are at least k and fit in the registers, they hold the answer and are searched likewise.
// - Otherwise the search reads the row in each of its rounds, and once more to write the picks.
//
// The sample decides only how long a row takes, never what is picked.
#pragma once

#include "device/block_scan.cuh"
#include "device/block_sums.cuh"
#include "device/held_keys.cuh"
#include "device/key_search.cuh"
#include "device/order_key.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "topk/kernels/candidates.cuh"
#include "topk/kernels/output.cuh"
#include "topk/kernels/problem.h"

namespace pagewarp::topk {

static_assert(kKeysPerThread == HeldKeys::kMaxSize);
static_assert(SharedLayout::kCounters - SharedLayout::kSums >= BlockSums::kSharedBytes);
static_assert(SharedLayout::kSearch + KeySearch::shared_bytes(32) == SharedLayout{32}.picks());
static_assert(kConfig.ring_bytes >= 32 * kKeysPerThread * 8, "The rings must hold the list");

/// Selects from a row of more than k scores.
class Selection {
 public:
  PW_INLINE Selection(const Problem& problem, const Row& row, ptx::SharedAddress shared,
                      BlockSums& sums, KeySearch& search, Output& output)
      : problem_(problem),
        row_(row),
        shared_(shared),
        sums_(sums),
        search_(search),
        output_(output) {}

  PW_INLINE void run() {
    if (row_.end <= layout().capacity()) {
      from_registers();
      return;
    }
    const Stream stream(row_, shared_ + layout().rings(), problem_.threads);
    if (!from_candidates(stream)) from_memory(stream);
  }

 private:
  [[nodiscard]] PW_INLINE SharedLayout layout() const { return {problem_.threads}; }

  template <class PlaceOf>
  PW_INLINE void write(Picker& picker, const HeldKeys& held, PlaceOf place_of_entry) {
    const SharedArray<u16> entries{shared_ + layout().picks()};
    const int count = picker.list(held, sums_, entries);
    output_.append(count, [&](int i) { return place_of_entry(entries[i]); });
  }

  PW_INLINE void from_registers() {
    const HeldKeys held = HeldKeys::of_row(row_, 0, problem_.threads);
    Picker picker(search_.find(held, kNanKey, Key::kHighest, problem_.k), problem_.higher_ties);
    write(picker, held, [](int entry) { return entry; });
  }

  /// Returns false, having written nothing, if the candidates are too few or too many.
  PW_INLINE bool from_candidates(const Stream& stream) {
    Sample sample(row_, problem_.k, layout());
    if (!sample.is_promising() || !Candidates::can_list(row_, layout())) return false;
    sample.load(row_, problem_.threads);
    stream.start();
    const Candidates candidates(shared_, layout());
    const u32 threshold = sample.threshold(search_);
    const int count = candidates.collect(stream, threshold);
    if (count < problem_.k || count > layout().capacity()) return false;

    const u32 highest = candidates.put_in_order(count, threshold, sums_);
    const HeldKeys held = HeldKeys::of_list(candidates.keys(), count, problem_.threads);
    Picker picker(search_.find(held, threshold, highest, problem_.k), problem_.higher_ties);
    write(picker, held, [&](int entry) { return candidates.places()[entry]; });
    return true;
  }

  PW_INLINE void from_memory(const Stream& stream) {
    Picker picker(search_.find(stream, kNanKey, Key::kHighest, problem_.k), problem_.higher_ties);
    PW_NO_UNROLL
    for (int first = 0; first < row_.end; first += layout().capacity()) {
      const HeldKeys held = HeldKeys::of_row(row_, first, problem_.threads);
      write(picker, held, [&](int entry) { return first + entry; });
    }
  }

  const Problem& problem_;
  Row row_;
  ptx::SharedAddress shared_;
  BlockSums& sums_;
  KeySearch& search_;
  Output& output_;
};

PW_KERNEL(top_k, kMaxThreads, 2, Problem) {
  const ptx::SharedAddress shared = ptx::shared_base();
  BlockSums sums(shared + SharedLayout::kSums, args.threads);
  KeySearch search(shared + SharedLayout::kSearch, sums);
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const int index = ptx::block_index();
  const RowTransform transform = args.transform_of(index, LoadGlobal{});
  const RowSpan span = args.span_of(index, LoadGlobal{});
  if (span.was_cut && ptx::thread_index() == 0) report(args, attn::kBadKvLength);
  const Row row =
      Row::at(args.scores.row<const u8>(index) + (i64{span.column} * Row::kBytes), span.length);
  Output output(args, row, span.first_pick, transform);
  if (span.length > args.k) {
    Selection(args, row, shared, sums, search, output).run();
  } else {
    output.append(span.length, [&](int i) { return row.first + i; });
    output.pad();
  }
}

}  // namespace pagewarp::topk
