// The exact top k of each row, by one block a row. A row takes the first way that it can:
//
// - One of at most k scores is listed.
// - One that fits in the block's registers is searched there.
// - A longer one is read once, for the scores that reach a threshold guessed from a sample. If they
//   are at least k and fit in the registers, they hold the answer and are searched likewise. If
//   not, their count corrects the guess for a second attempt.
// - If they are too few because one value fills much of the row, as a mask's -inf does, a second
//   pass counts that value, and a third writes the picks.
// - Otherwise the search reads the row in each of its rounds, and once more to write the picks.
//
// The sample decides only how long a row takes, never what is picked.
#pragma once

#include "device/block_scan.cuh"
#include "device/block_sums.cuh"
#include "device/held_keys.cuh"
#include "device/key_search.cuh"
#include "device/order_key.h"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/row_stream.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "topk/kernels/candidates.cuh"
#include "topk/kernels/output.cuh"
#include "topk/kernels/problem.h"
#include "topk/kernels/sample.cuh"
#include "topk/kernels/types.cuh"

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
    if (!kConfig.long_rows || row_.end <= layout().capacity()) {
      from_registers();
      return;
    }
    const Stream stream(row_, shared_ + layout().rings(), problem_.threads);
    KeyCut crowded{};
    if (!from_candidates(stream, crowded)) from_memory(stream, crowded);
  }

 private:
  static constexpr int kAttempts = 2;

  [[nodiscard]] PW_INLINE SharedLayout layout() const { return {problem_.threads}; }

  /// Picks from keys that are all from `low` to `high`.
  template <class PlaceOf>
  PW_INLINE void from_keys(const HeldKeys& held, u32 low, u32 high, PlaceOf place_of_entry) {
    Picker picker(search_.find(held, low, high, problem_.k), problem_.higher_ties);
    const SharedArray<u16> entries{shared_ + layout().picks()};
    const int count = picker.list(held, sums_, entries);
    output_.append(count, [&](int i) { return place_of_entry(entries[i]); });
  }

  PW_INLINE void from_registers() {
    const HeldKeys held = HeldKeys::of_row(row_, shared_ + layout().picks(), problem_.threads);
    from_keys(held, kNanKey, Key::kHighest, [](int entry) { return entry; });
  }

  /// Returns false, having written nothing, if the candidates are too few or too many. If a crowded
  /// key may make up for too few, it sets `crowded`, but for its count.
  PW_INLINE bool from_candidates(const Stream& stream, KeyCut& crowded) {
    if (!Candidates::can_list(row_, layout())) return false;
    const int k = problem_.k;
    const Candidates candidates(shared_, layout());
    Sample sample(row_, k, shared_, layout());
    PW_NO_UNROLL
    for (int attempt = 0; attempt < kAttempts && sample.is_promising(); ++attempt) {
      sample.start(row_);
      stream.start();
      candidates.clear();
      const Threshold threshold = sample.threshold(search_);
      const int count = candidates.collect(stream, threshold.key);
      if (count >= k && count <= layout().capacity()) {
        from_list(candidates, count, threshold.key);
        return true;
      }
      if (count < k && threshold.crowded_key != kNoKey) {
        crowded = {threshold.crowded_key, threshold.crowded_key, k - count, 0};
        return false;
      }
      sample.correct(threshold, count, k);
      ptx::sync_block();  // Every thread has read the count before it is cleared.
    }
    return false;
  }

  PW_INLINE void from_list(const Candidates& candidates, int count, u32 lowest) {
    const u32 highest = candidates.put_in_order(count, lowest, sums_);
    const HeldKeys held = HeldKeys::of_list(candidates.keys(), count, problem_.threads);
    from_keys(held, lowest, highest, [&](int entry) { return candidates.places()[entry]; });
  }

  PW_INLINE int count_reaching(const Stream& stream, u32 key) {
    int count = 0;
    stream.start();
    stream.finish([&](const Run& run) { count += ptx::count_bits(run.reaching(key)); });
    return sums_.scan(count).total;
  }

  PW_INLINE void from_memory(const Stream& stream, KeyCut cut) {
    if (cut.low != kNoKey) cut.count = count_reaching(stream, cut.low) - (problem_.k - cut.take);
    if (cut.low == kNoKey || cut.count < cut.take) {
      cut = search_.find(stream, kNanKey, Key::kHighest, problem_.k);
    }
    Picker picker(cut, problem_.higher_ties);
    const SharedArray<u16> entries{shared_ + layout().candidates()};
    stream.start();
    stream.finish(
        [&](const Run& run) {
          const int first = run.place - (ptx::thread_index() * kRunPlaces);
          output_.append(picker.list(run, sums_, entries),
                         [&](int i) { return first + entries[i]; });
        },
        /*in_step=*/true);
  }

  const Problem& problem_;
  Row row_;
  ptx::SharedAddress shared_;
  BlockSums& sums_;
  KeySearch& search_;
  Output& output_;
};

PW_KERNEL(top_k, kMaxThreads, kConfig.long_rows ? 1 : 2, Problem) {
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
