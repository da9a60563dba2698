// The last part of the schedule: from the blocks' cuts to the list of pieces.
//
// A cut splits its item if both sides are long enough and there are slots, and otherwise moves to
// the start of a piece. Pieces are listed in the order of the line, so a piece's position is the
// number of its item plus the number of splits up to it, and each block has a run of them.
#pragma once

#include "attention/kernels/config.h"
#include "attention/kernels/schedule_deal.cuh"
#include "attention/kernels/schedule_items.cuh"
#include "attention/kernels/schedule_memory.cuh"
#include "attention/kernels/work.h"
#include "device/block_scan.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"

namespace pagewarp::attn {

/// Every thread of the block calls each member.
class PieceList {
 public:
  /// Thread i gives the cut at which block i starts. Cuts never fall, and from number `blocks` on
  /// they are past the last item.
  PW_INLINE PieceList(const KernelPlan& plan, bool segmented, const ItemList& items,
                      const ScheduleMemory& memory, Cut wanted, int blocks, ScheduleScan& scan)
      : plan_(plan), segmented_(segmented), items_(items), memory_(memory), blocks_(blocks) {
    const int block = ptx::thread_index();
    const int least = plan.cost.least_piece;
    const int steps = wanted.item < items.count ? items.steps_of(wanted.item) : 0;
    const int step = nearest_segment(wanted.step);
    const bool inside = step >= least && steps - step >= least;
    memory.cuts.set(block, {inside ? wanted.item : -1, inside && least > 1 ? step / least : step});
    ptx::sync_block();

    const Cut earlier = memory.cuts[greater(block - 1, 0)];
    const bool first_of_item = inside && earlier.item != wanted.item;
    const bool distinct = first_of_item || (inside && earlier.step != memory.cuts[block].step);
    const int first_slot =
        segmented ? take_segment_slots(wanted.item, inside, first_of_item, scan) : 0;
    const bool splits = distinct && first_slot >= 0 && has_slots(block);
    const Prefix<int> numbers = scan.sum(splits ? 1 : 0);
    splits_ = numbers.total;

    // Where slots are plenty, a cut just after a split stays there, and its block takes the piece.
    const bool moves = !splits && (!inside || first_slot < 0 || is_short_of_slots());
    const bool moves_on = moves && wanted.item < items.count && 2 * wanted.step > steps &&
                          (step >= least || steps - step < least);
    run_begin_ = wanted.item + numbers.before + (splits || moves_on ? 1 : 0);
    memory.run_begins.set(block, run_begin_);
    if (splits) {
      memory.splits.set(numbers.before,
                        {wanted.item, run_begin_, share_at(step, steps), first_slot});
    }
    ptx::sync_block();
  }

  /// Writes the list from the first item that was not dealt, and the work of each block.
  PW_INLINE void write(const Hand& hand, bool apportioned) const {
    const int block = ptx::thread_index();
    const int end = items_.count + splits_;
    const int run = (block + 1 < blocks_ ? memory_.run_begins[block + 1] : end) - run_begin_;
    if (block < plan_.blocks) {
      ptx::store_global(&plan_.lists.blocks[block].range, ItemRange{.count = hand.items + run,
                                                                    .dealt = hand.items,
                                                                    .stride = blocks_,
                                                                    .run_begin = run_begin_});
    }
    // The blocks' own threads copy their first pieces, while the others start on the list.
    PW_NO_UNROLL
    for (int i = block - blocks_; hand.next_item + i < end; i += kScheduleThreads) {
      if (i < 0 && (hand.items > 0 || run == 0)) continue;
      const int position = i < 0 ? run_begin_ : hand.next_item + i;
      WorkItem piece = piece_at(position);
      piece.merged_later = apportioned && piece.pieces >= plan_.cost.least_merged_later ? 1 : 0;
      ptx::store_global(i < 0 ? &plan_.lists.blocks[block].first : plan_.lists.items + position,
                        piece);
      if (i >= 0 && piece.pieces > 1) zero_counters(piece.first_slot + piece.piece);
    }
  }

 private:
  [[nodiscard]] PW_INLINE int nearest_segment(int step) const {
    const int grain = plan_.segment_steps;
    return segmented_ ? (step + (grain / 2)) / grain * grain : step;
  }

  /// Half a step too much rounds down to `step` again when the hint was right.
  static PW_INLINE u32 share_at(int step, int steps) {
    const float share = (static_cast<float>(step) + 0.5F) * ratio(kWholeShare, steps);
    return lesser(static_cast<u32>(share), kWholeShare - 1);
  }

  /// A split takes at most two slots.
  [[nodiscard]] PW_INLINE bool is_short_of_slots() const { return plan_.slots / 2 < blocks_ - 1; }

  [[nodiscard]] PW_INLINE bool has_slots(int block) const {
    const int splits = plan_.slots / 2;
    return !is_short_of_slots() || block * splits / blocks_ != (block - 1) * splits / blocks_;
  }

  /// The first of the item's slots, one for each segment; -1 if they have run out.
  PW_INLINE int take_segment_slots(int item, bool inside, bool first_of_item,
                                   ScheduleScan& scan) const {
    const int count = inside ? ceil_div(items_.item(item).request.kv_len, kSegmentKeys) : 0;
    const int taken = first_of_item ? count : 0;
    const int end = scan.sum(taken).before + taken;
    return end <= plan_.slots ? end - count : -1;
  }

  /// How many splits `holds` is true of. They must be the first ones.
  template <class Holds>
  [[nodiscard]] PW_INLINE int count_splits(int first, int end, Holds holds) const {
    return last_where(first, end + 1, [&](int count) { return holds(memory_.splits[count - 1]); });
  }

  [[nodiscard]] PW_INLINE WorkItem piece_at(int position) const {
    const int passed =
        count_splits(0, splits_, [&](const Split& split) { return split.position <= position; });
    const int index = position - passed;
    WorkItem piece = items_.item(index);
    int first = passed;  // The item's splits.
    int end = passed;
    if (passed > 0 && memory_.splits[passed - 1].item == index) {
      piece.share_begin = memory_.splits[passed - 1].share;
      first = count_splits(0, passed - 1, [&](const Split& split) { return split.item < index; });
    }
    if (passed < splits_ && memory_.splits[passed].item == index) {
      piece.share_end = memory_.splits[passed].share;
      end = count_splits(passed + 1, splits_,
                         [&](const Split& split) { return split.item == index; });
    }
    piece.pieces = end - first + 1;
    piece.piece = passed - first;
    if (end > first) {
      piece.first_slot = segmented_ ? memory_.splits[first].first_slot : 2 * first;
    }
    return piece;
  }

  PW_INLINE void zero_counters(int slot) const {
    auto* counters =
        reinterpret_cast<Vector<u32, 4>*>(plan_.lists.counters + (i64{slot} * kCountersPerSlot));
    PW_UNROLL
    for (int i = 0; i < kCountersPerSlot / 4; ++i)
      ptx::store_global(counters + i, Vector<u32, 4>{});
  }

  const KernelPlan& plan_;
  bool segmented_;
  const ItemList& items_;
  const ScheduleMemory& memory_;
  int blocks_;
  int splits_;
  int run_begin_;  ///< Of this thread's block.
};

}  // namespace pagewarp::attn
