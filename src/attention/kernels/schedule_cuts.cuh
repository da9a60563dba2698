// Two ways to find where each block's work should start. Thread i finds block i's cut.
#pragma once

#include "attention/kernels/schedule_deal.cuh"
#include "attention/kernels/schedule_items.cuh"
#include "attention/kernels/schedule_memory.cuh"
#include "attention/kernels/work.h"
#include "device/block_scan.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"

namespace pagewarp::attn {

/// The cost of the shortest pieces that repay their merging.
PW_INLINE float least_piece_cost(const ItemList& items, const CostModel& cost, int most_merged) {
  const auto least = static_cast<float>(cost.least_piece * CostModel::kStepCost);
  // An item of cost c in pieces of cost p takes p + merge * c / p, which is least at this p.
  const float merges =
      static_cast<float>(items.cost_of(items.longest_steps)) * static_cast<float>(cost.merge);
  const float best = ptx::exp2(0.5F * ptx::log2(merges));
  const float finest = greater(ratio(items.total_cost, items.blocks), least);
  const bool levels_off = finest + static_cast<float>(cost.merge * most_merged) < 2 * best;
  return levels_off ? least : greater(best, least);
}

/// Gives each item blocks of its own, so that no block starts and finishes twice.
class Apportionment {
 public:
  int blocks = 0;  ///< That get work; 0 if the longest piece would be slower than pouring.

  PW_INLINE Apportionment(const CostModel& cost, const ItemList& items,
                          const ScheduleMemory& memory, ScheduleScan& scan)
      : items_(items), memory_(memory) {
    if (items.count > items.blocks) return;
    const int index = ptx::thread_index();
    const int steps = index < items.count ? items.steps_of(index) : 0;
    // One scan counts the blocks for several lengths of a piece, and the shortest that fits wins.
    u64 counts = 0;
    const Lengths lengths = lengths_to_try(cost);
    PW_UNROLL
    for (int i = 0; i < kTries; ++i) {
      const float length = lengths.of(i);
      const float pieces = ratio(static_cast<float>(steps) + length - 0.5F, length);
      counts |= u64{static_cast<u32>(greater(pieces, 1.0F))} << (kCountBits * i);
    }
    const Prefix<u64> sums = scan.sum(index < items.count ? counts : 0);
    int first_block = 0;
    PW_UNROLL
    for (int i = kTries - 1; i >= 0; --i) {
      if (count_of(sums.total, i) > items.blocks) continue;
      blocks = count_of(sums.total, i);
      first_block = count_of(sums.before, i);
    }
    memory.first_blocks.set(index, first_block);
    ptx::sync_block();
  }

  [[nodiscard]] PW_INLINE Cut cut() const {
    const int block = ptx::thread_index();
    if (block >= blocks) return {items_.count, 0};
    const SharedArray<int> firsts = memory_.first_blocks;
    const int item = last_where(0, items_.count, [&](int i) { return firsts[i] <= block; });
    const int pieces = (item + 1 < items_.count ? firsts[item + 1] : blocks) - firsts[item];
    const float steps =
        static_cast<float>(block - firsts[item]) * ratio(items_.steps_of(item), pieces);
    return {item, static_cast<int>(steps + 0.4F)};
  }

 private:
  static constexpr int kTries = 4;
  static constexpr int kCountBits = 16;  ///< No length needs more than about twice the blocks.

  /// In steps.
  struct Lengths {
    float shortest;
    float longest;

    [[nodiscard]] PW_INLINE float of(int i) const {
      return whole(shortest + ((longest - shortest) * (static_cast<float>(i) / (kTries - 1))) +
                   0.5F);
    }
  };

  static PW_INLINE float whole(float value) { return static_cast<float>(static_cast<int>(value)); }

  static PW_INLINE int count_of(u64 counts, int i) {
    return static_cast<u16>(counts >> (kCountBits * i));
  }

  [[nodiscard]] PW_INLINE Lengths lengths_to_try(const CostModel& cost) const {
    constexpr float kStepsPerCost = 1.0F / CostModel::kStepCost;
    const float split = static_cast<float>(cost.split) * kStepsPerCost;
    const float share =
        ratio(items_.total_cost - (i64{items_.count} * cost.item), items_.blocks) * kStepsPerCost;
    const float least =
        least_piece_cost(items_, cost, lesser(cost.most_merged, cost.least_merged_later));
    const float shortest = greater(whole(share + 0.999F), whole((least * kStepsPerCost) + 0.5F));
    const auto unsplit = static_cast<float>(greater(items_.longest_steps, 1));
    const float spared = share * ratio(100, greater(100 - cost.spare_percent, 1));
    if (unsplit <= greater(greater(share, whole((least * kStepsPerCost) + 0.5F)) + split, spared))
      return {unsplit, unsplit};
    return {shortest, greater(shortest, whole(greater(share + split, spared)))};
  }

  const ItemList& items_;
  const ScheduleMemory& memory_;
};

/// How many blocks should be poured into: fewer than all, if that saves merging or splitting.
PW_INLINE int choose_blocks(const ItemList& items, const CostModel& cost) {
  const auto total = static_cast<float>(items.total_cost);
  int most = items.blocks;
  if (items.count < most) {
    const float useful = ratio(total, least_piece_cost(items, cost, cost.most_merged));
    return greater(static_cast<int>(lesser(useful, static_cast<float>(most))), items.count);
  }
  // With this many blocks, equal items are not split.
  const int even = ceil_div(items.count, ceil_div(items.count, most));
  const float lost = ratio(total, even) - ratio(total, most);
  const bool spare = (most - even) * 100 <= most * cost.spare_percent;
  return spare || lost <= static_cast<float>(cost.split) ? even : most;
}

/// Each of `blocks` takes the stretch of the line that brings it level with the rest.
PW_INLINE Cut pour(const CostModel& cost, const ItemList& items, const Hand& hand, int blocks,
                   ScheduleScan& scan) {
  const int block = ptx::thread_index();
  if (hand.next_item >= items.count) return {items.count, 0};
  Prefix<int> rooms{block, blocks};
  if (hand.next_item > 0) {
    rooms = scan.sum(greater(hand.room, 0));
  } else if (items.total_cost == items.count * items.cost_of(items.longest_steps)) {
    // Equal items stay whole if only the last block is then short of some.
    const int each = ceil_div(items.count, blocks);
    if ((blocks - 1) * each < items.count) return {block < blocks ? block * each : items.count, 0};
  }
  if (block >= blocks) return {items.count, 0};
  if (block == 0) return {hand.next_item, 0};

  // However this is rounded, it never falls from one block to the next.
  const i64 dealt = items.start_of(hand.next_item);
  const float per_room = ratio(items.total_cost - dealt, greater(rooms.total, 1));
  const i64 point = dealt + static_cast<i64>(static_cast<float>(rooms.before) * per_room);
  const int item = items.item_at(point, hand.next_item);
  const i64 within = point - items.start_of(item) - (cost.item / 2) + (CostModel::kStepCost / 2);
  return {item, static_cast<int>(greater<i64>(within, 0) / CostModel::kStepCost)};
}

}  // namespace pagewarp::attn
