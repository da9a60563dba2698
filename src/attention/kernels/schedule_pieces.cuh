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
#include "device/ptx/math.cuh"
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
    memory.cuts.set(block, {inside ? wanted.item : -1, step >> (31 - ptx::leading_zeros(least))});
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
    first_ = {wanted.item + (moves_on ? 1 : 0), numbers.before + (splits ? 1 : 0)};
    memory.run_begins.set(block, first_.position());
    if (splits) memory.splits.set(numbers.before, {wanted.item, share_at(step, steps), first_slot});
    ptx::sync_block();
  }

  /// Writes a part of the list from the first item that was not dealt, and of the blocks' work.
  PW_INLINE void write(ListPart part, const Hand& hand, bool apportioned) const {
    const int block = ptx::thread_index();
    const int begin = first_.position();
    const int run =
        (block + 1 < blocks_ ? memory_.run_begins[block + 1] : items_.count + splits_) - begin;
    if (block < plan_.blocks && part.has(block)) {
      ptx::store_global(&plan_.lists.blocks[block].range, ItemRange{.count = hand.items + run,
                                                                    .dealt = hand.items,
                                                                    .stride = blocks_,
                                                                    .run_begin = begin});
    }
    // The blocks' own warps copy their first pieces, while the others start on the list: the piece
    // after each split, and then the first piece of each item.
    const int pieces = splits_ + items_.count - hand.next_item;
    PW_NO_UNROLL
    for (int i = block - round_up(blocks_, 32);; i += kScheduleThreads) {
      const int number = (i * part.count) + part.index;
      if (i < 0 && (block >= blocks_ || hand.items > 0 || run == 0 || !part.has(block))) continue;
      if (i >= 0 && number >= pieces) break;
      Place place = first_;
      if (i >= 0) {
        place = number < splits_ ? Place{memory_.splits[number].item, number + 1}
                                 : Place{hand.next_item + number - splits_, 0};
      }
      const SplitRange splits = splits_of(place.item);
      place.splits = greater(place.splits, splits.first);
      WorkItem piece = piece_at(place, splits);
      piece.merged_later = apportioned && piece.pieces >= plan_.cost.least_merged_later ? 1 : 0;
      ptx::store_global(
          i < 0 ? &plan_.lists.blocks[block].first : plan_.lists.items + place.position(), piece);
      if (i >= 0 && piece.pieces > 1) zero_counters(piece.first_slot + piece.piece);
    }
  }

 private:
  /// Where a piece starts.
  struct Place {
    int item;
    int splits;  ///< Before it, or at its start.

    [[nodiscard]] PW_INLINE int position() const { return item + splits; }
  };

  struct SplitRange {
    int first;
    int end;
  };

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

  /// Two binary searches, side by side so that their reads overlap.
  [[nodiscard]] PW_INLINE SplitRange splits_of(int item) const {
    SplitRange range{};
    PW_NO_UNROLL
    for (int span = splits_ + 1; span > 1; span -= span >> 1) {
      const int half = span >> 1;
      range.first += memory_.splits[range.first + half - 1].item < item ? half : 0;
      range.end += memory_.splits[range.end + half - 1].item <= item ? half : 0;
    }
    return range;
  }

  [[nodiscard]] PW_INLINE WorkItem piece_at(Place place, SplitRange splits) const {
    WorkItem piece = items_.item(place.item);
    if (place.splits > splits.first) piece.share_begin = memory_.splits[place.splits - 1].share;
    if (place.splits < splits.end) piece.share_end = memory_.splits[place.splits].share;
    piece.pieces = splits.end - splits.first + 1;
    piece.piece = place.splits - splits.first;
    if (piece.pieces > 1) {
      piece.first_slot = segmented_ ? memory_.splits[splits.first].first_slot : 2 * splits.first;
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
  Place first_;  ///< Of the run of this thread's block.
};

}  // namespace pagewarp::attn
