// Turns lengths into a balanced list of work for each block of the wide and narrow kernels.
// One block plans each kernel; within it, thread i keeps the books of that kernel's block i.
//
// Wide items are first dealt whole, one to each block in a round, the longest to the least loaded.
// Blocks then work on neighbouring items at any time, and share their keys in L2. What is left,
// and all narrow work, is poured: the items are laid end to end, each block takes the stretch
// that brings it level with the rest, and an item that spans a boundary is split there.
#pragma once

#include "attention/kernels/config.h"
#include "attention/kernels/schedule_items.cuh"
#include "attention/kernels/work.h"
#include "device/block_scan.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"

namespace pagewarp::attn {

/// How many blocks should take work: fewer than all, if that saves merging or splitting.
PW_INLINE int choose_blocks(const ItemList& items, const CostModel& cost) {
  const auto total = static_cast<float>(items.total_cost);
  // An item of cost c in pieces of cost p takes p + merge * c / p, which is least at this p.
  const float merges =
      static_cast<float>(items.cost_of(items.longest_steps)) * static_cast<float>(cost.merge);
  const float least = greater(ptx::exp2(0.5F * ptx::log2(merges)),
                              static_cast<float>(cost.least_piece * CostModel::kStepCost));
  const int useful = static_cast<int>(lesser(total / least, static_cast<float>(items.blocks)));
  const int most = clamp(greater(useful, items.count), 1, items.blocks);

  // With this many blocks, equal items are split evenly or not at all.
  const int even = items.count <= most ? most / items.count * items.count
                                       : ceil_div(items.count, ceil_div(items.count, most));
  const float lost = (total / static_cast<float>(even)) - (total / static_cast<float>(most));
  const bool spare = (most - even) * 100 <= most * cost.spare_percent;
  return spare || lost <= static_cast<float>(cost.split) ? even : most;
}

class Balancer {
 public:
  PW_INLINE Balancer(const KernelPlan& plan, const ItemList& items, ScheduleScan& scan)
      : plan_(plan),
        items_(items),
        scan_(scan),
        block_(ptx::thread_index()),
        blocks_(choose_blocks(items, plan.cost)),
        target_(ceil_div(items.total_cost, i64{blocks_})) {}

  /// Deals rounds until one would carry a block too far past its fair load. Each thread takes an
  /// item, so several rounds go at once. They alternate in direction, which keeps the loads level.
  PW_INLINE void deal() {
    const int rounds = lesser(kScheduleThreads / blocks_, ceil_div(items_.count, blocks_));
    for (int kept = rounds; kept == rounds && next_item_ < items_.count;) {
      propose_rounds(rounds);
      // The first round that overloads any block ends the dealing.
      int fitting = 0;
      for (i64 load = load_; fitting < rounds; ++fitting) {
        load += proposed_cost(fitting);
        if (load > target_ + plan_.cost.split) break;
      }
      kept = rounds - scan_.max(rounds - fitting).total;
      for (int round = 0; round < kept; ++round) {
        load_ += proposed_cost(round);
        dealt_ += has_proposal(round) ? 1 : 0;
      }
      next_item_ += kept * blocks_;
    }
  }

  /// Shares out all that has not been dealt.
  PW_INLINE void pour() {
    run_begin_.set(block_, kNoRun);
    run_end_.set(block_, 0);
    if (block_ == 0) slots_used_.set(0, 0);
    if (next_item_ >= items_.count) return;

    mark_boundaries();
    i64 poured = 0;
    for (int first = next_item_; first < items_.count; first += kScheduleThreads) {
      const int index = first + ptx::thread_index();
      const int steps = index < items_.count ? items_.steps_of(index) : 0;
      const Prefix<i64> line = scan_.sum(index < items_.count ? items_.cost_of(steps) : 0);
      if (index < items_.count) pour_item(index, steps, poured + line.before);
      poured += line.total;
    }
    ptx::sync_block();
  }

  /// The work of this thread's block, once all has been shared out.
  [[nodiscard]] PW_INLINE BlockWork block_work() const {
    BlockWork work{};
    work.range = {.count = dealt_ + greater(run_end_[block_] - run_begin_[block_], 0),
                  .dealt = dealt_,
                  .stride = blocks_,
                  .run_begin = run_begin_[block_]};
    if (work.range.count > 0) {
      work.first = ptx::load_global(plan_.lists.items + work.range.position(block_, 0));
    }
    return work;
  }

 private:
  static constexpr int kNoRun = 0x7FFFFFFF;
  static constexpr int kLastKey = 0x7FFFFFFF;
  static constexpr int kLengthKeys = (kLastKey / kScheduleThreads / kScheduleThreads) + 1;

  /// Orders by `value`, then by thread. Values past the clamp only cost some balance.
  [[nodiscard]] static PW_INLINE int sort_key(i64 value) {
    constexpr i64 kLargest = kLastKey / kScheduleThreads;
    return (static_cast<int>(clamp<i64>(value, 0, kLargest)) * kScheduleThreads) +
           ptx::thread_index();
  }

  /// How many of `count` keys from number `first` on are less than `key`. They are read four at a
  /// time, so all earlier keys must be less than it, and all later ones greater.
  static PW_INLINE int rank_among(SharedArray<int> keys, int first, int count, int key) {
    const SharedArray<Vector<int, 4>> fours{keys.base};
    int rank = -(first % 4);
    for (int i = first / 4; i < ceil_div(first + count, 4); ++i) {
      const Vector<int, 4> four = fours[i];
      PW_UNROLL
      for (const int other : four.at) rank += other < key ? 1 : 0;
    }
    return rank;
  }

  /// Writes the next rounds' items to the blocks that would get them.
  PW_INLINE void propose_rounds(int rounds) const {
    const int thread = ptx::thread_index();
    const int round = thread / blocks_;
    const bool in_round = round < rounds;
    const bool exists = in_round && next_item_ + thread < items_.count;
    const int steps = exists ? items_.steps_of(next_item_ + thread) : -1;
    // Round by round, the longest first. A gap counts as shorter than any item.
    const int item_key =
        sort_key((round * kLengthKeys) + kLengthKeys - 2 - lesser(steps, kLengthKeys - 2));
    const int load_key = block_ < blocks_ ? sort_key(load_) : kLastKey;
    item_keys_.set(thread, item_key);
    load_keys_.set(thread, load_key);
    ptx::sync_block();

    const bool level = next_item_ == 0;
    if (block_ < blocks_)
      block_by_rank_.set(level ? block_ : rank_among(load_keys_, 0, blocks_, load_key), block_);
    const int rank = in_round ? rank_among(item_keys_, round * blocks_, blocks_, item_key) : 0;
    ptx::sync_block();

    if (in_round) {
      const int position =
          (round * blocks_) + block_by_rank_[round % 2 == 0 ? rank : blocks_ - 1 - rank];
      proposed_steps_.set(position, steps);
      if (exists)
        ptx::store_global(plan_.lists.items + next_item_ + position,
                          items_.item(next_item_ + thread));
    }
    ptx::sync_block();
  }

  /// Whether this thread's block would get an item in a round. Only the last round has gaps.
  [[nodiscard]] PW_INLINE bool has_proposal(int round) const {
    return block_ < blocks_ && proposed_steps_[(round * blocks_) + block_] >= 0;
  }

  [[nodiscard]] PW_INLINE i64 proposed_cost(int round) const {
    return has_proposal(round) ? items_.cost_of(proposed_steps_[(round * blocks_) + block_]) : 0;
  }

  /// Finds where each block's stretch of the line ends.
  PW_INLINE void mark_boundaries() {
    if (next_item_ == 0) {
      boundary_.set(block_, scaled(items_.total_cost, block_ + 1, blocks_));
      return;
    }
    const i64 room = block_ < blocks_ ? greater<i64>(target_ - load_, 0) : 0;
    const Prefix<i64> rooms = scan_.sum(room);
    const i64 left = items_.total_cost - scan_.sum(load_).total;
    boundary_.set(block_, scaled(left, rooms.before + room, rooms.total));
  }

  /// value * part / whole, rounded down; it never falls as `part` rises.
  static PW_INLINE i64 scaled(i64 value, i64 part, i64 whole) {
    const double share = static_cast<double>(part) / static_cast<double>(whole);
    return static_cast<i64>(static_cast<double>(value) * share);
  }

  /// The first block whose stretch ends after this point of the line; else the last block.
  [[nodiscard]] PW_INLINE int block_at(i64 point) const {
    int low = 0;
    for (int span = blocks_; span > 1; span -= span / 2) {
      if (boundary_[low + (span / 2) - 1] <= point) low += span / 2;
    }
    return low;
  }

  /// A split takes at most two slots, so with too few slots only some boundaries may split.
  [[nodiscard]] PW_INLINE bool may_split_after(int block) const {
    const int splits = plan_.slots / 2;
    return splits >= blocks_ - 1 || (block + 1) * splits / blocks_ != block * splits / blocks_;
  }

  [[nodiscard]] PW_INLINE int nearest_cut(int step) const {
    const int grain = plan_.segment_steps;
    return grain == 0 ? step : (step + (grain / 2)) / grain * grain;
  }

  /// Calls `take(block, begin, end)` for each piece of the item that starts at `start`.
  template <class Take>
  PW_INLINE void for_each_piece(int steps, i64 start, bool may_split, Take take) const {
    const int least = plan_.cost.least_piece;
    const i64 first_step_at = start + (plan_.cost.item / 2) - (CostModel::kStepCost / 2);
    const int last_block = block_at(start + items_.cost_of(steps) - 1);
    int begin = 0;
    int block = block_at(start);
    for (; block < last_block; ++block) {
      const auto reach =
          nearest_cut(static_cast<int>((boundary_[block] - first_step_at) / CostModel::kStepCost));
      if (reach - begin >= least && steps - reach >= least && may_split && may_split_after(block)) {
        take(block, begin, reach);
        begin = reach;
      } else if (reach - begin > steps - reach &&
                 (steps - reach < least || block + 1 == last_block)) {
        break;  // The rest is nearer to this block than to the next.
      }
    }
    take(block, begin, steps);
  }

  PW_INLINE void pour_item(int index, int steps, i64 start) const {
    WorkItem item = items_.item(index);
    item.pieces = 0;
    for_each_piece(steps, start, true, [&](int, int, int) { ++item.pieces; });
    if (item.pieces > 1) {
      item.first_slot = take_slots(
          plan_.segment_steps == 0 ? item.pieces : ceil_div(item.request.kv_len, kSegmentKeys));
      if (item.first_slot < 0) item.pieces = 1;
    }

    const double share_per_step = item.pieces > 1 ? double{kWholeShare} / steps : 0.0;
    for_each_piece(steps, start, item.pieces > 1, [&](int block, int /*begin*/, int end) {
      // Half a step too much rounds down to `end` again when the hint was right.
      item.share_end = end == steps ? kWholeShare : static_cast<u32>((end + 0.5) * share_per_step);
      // Along the line the item or the block always advances, so no two pieces share a position.
      const int position = index + block;
      ptx::store_global(plan_.lists.items + position, item);
      ptx::atomic_min_shared(run_begin_.address(block), position);
      ptx::atomic_max_shared(run_end_.address(block), position + 1);
      item.share_begin = item.share_end;
      ++item.piece;
    });
  }

  /// Which slots an item gets varies from one schedule to the next; its result does not.
  /// Returns -1 if they have run out, as only those for segments can.
  [[nodiscard]] PW_INLINE int take_slots(int count) const {
    const int first =
        ptx::atomic_add_shared(slots_used_.address(0), lesser(count, plan_.slots + 1));
    if (first + count > plan_.slots) return -1;
    auto* counters =
        reinterpret_cast<Vector<u32, 4>*>(plan_.lists.counters + (i64{first} * kCountersPerSlot));
    for (int i = 0; i < kCountersPerSlot / 4; ++i)
      ptx::store_global(counters + i, Vector<u32, 4>{});
    return first;
  }

  const KernelPlan& plan_;
  const ItemList& items_;
  ScheduleScan& scan_;
  int block_;
  int blocks_;
  i64 target_;  ///< A block's fair load.
  i64 load_ = 0;
  int dealt_ = 0;
  int next_item_ = 0;

  SharedArray<i64> boundary_{ptx::shared_base() + ScheduleScan::kSharedBytes};
  SharedArray<int> item_keys_{boundary_.address(kMaxBlocks)};
  SharedArray<int> load_keys_{item_keys_.address(kScheduleThreads)};
  SharedArray<int> proposed_steps_{load_keys_.address(kScheduleThreads)};
  SharedArray<int> block_by_rank_{proposed_steps_.address(kScheduleThreads)};
  SharedArray<int> run_begin_{block_by_rank_.address(kMaxBlocks)};
  SharedArray<int> run_end_{run_begin_.address(kMaxBlocks)};
  SharedArray<int> slots_used_{run_end_.address(kMaxBlocks)};
};

PW_KERNEL(attention_schedule, kScheduleThreads, 1, ScheduleArgs) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (ptx::block_index() == 0 && ptx::thread_index() == 0) {
    ptx::store_global(&args.header->schedule_tag, args.plan_tag);
    if (ptx::load_global(&args.header->status).plan_tag != args.plan_tag) {
      ptx::store_global(&args.header->status, PlanStatus{args.plan_tag, 0});
    }
  }

  const bool narrow = ptx::block_index() == 1 || args.wide.blocks == 0;
  const KernelPlan& plan = narrow ? args.narrow : args.wide;
  ScheduleScan scan(ptx::shared_base());
  const ItemList items(args, narrow, scan);
  BlockWork work{};
  if (items.count > 0) {
    Balancer balancer(plan, items, scan);
    if (!narrow) balancer.deal();
    balancer.pour();
    work = balancer.block_work();
  }
  if (ptx::thread_index() < plan.blocks) {
    ptx::store_global(plan.lists.blocks + ptx::thread_index(), work);
  }
}

}  // namespace pagewarp::attn
