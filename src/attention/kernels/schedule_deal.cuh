// Dealing wide items whole, one to each block in a round, the longest to the least loaded.
// Blocks then work on neighbouring items at any time, and share their keys in L2.
#pragma once

#include "attention/kernels/schedule_items.cuh"
#include "attention/kernels/schedule_memory.cuh"
#include "attention/kernels/work.h"
#include "device/block_scan.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"

namespace pagewarp::attn {

/// What has been dealt.
struct Hand {
  int next_item = 0;  ///< The first that no block has got.
  int items = 0;      ///< Of this thread's block.
  i64 load = 0;       ///< Their cost.
};

/// Each thread takes an item, so several rounds go at once. They alternate in direction, which
/// keeps the loads level.
class Dealer {
 public:
  PW_INLINE Dealer(const KernelPlan& plan, const ItemList& items, const ScheduleMemory& memory,
                   int blocks)
      : plan_(plan),
        items_(items),
        memory_(memory),
        blocks_(blocks),
        rounds_(lesser(kScheduleThreads / blocks, ceil_div(items.count, blocks))),
        round_(ptx::thread_index() / blocks) {}

  /// Deals rounds until one would carry a block's load past `most`.
  PW_INLINE Hand deal(i64 most, ScheduleScan& scan) const {
    Hand hand;
    PW_NO_UNROLL
    for (int kept = rounds_; kept == rounds_ && hand.next_item < items_.count;) {
      propose_rounds(hand);
      int fitting = 0;
      PW_NO_UNROLL
      for (i64 load = hand.load; fitting < rounds_; ++fitting) {
        load += proposed_cost(fitting);
        if (load > most) break;
      }
      kept = rounds_ - scan.max(rounds_ - fitting).total;
      PW_NO_UNROLL
      for (int round = 0; round < kept; ++round) {
        hand.load += proposed_cost(round);
        hand.items += proposed_steps(round) >= 0 ? 1 : 0;
      }
      hand.next_item += kept * blocks_;
    }
    return hand;
  }

 private:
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
    u32 less[4] = {};
    for (int i = first / 4; i < ceil_div(first + count, 4); ++i) {
      const Vector<int, 4> four = fours[i];
      PW_UNROLL
      for (int j = 0; j < 4; ++j) less[j] += static_cast<u32>(four.at[j] - key) >> 31;
    }
    return static_cast<int>(less[0] + less[1] + less[2] + less[3]) - (first % 4);
  }

  /// Writes the next rounds' items to the blocks that would get them.
  PW_INLINE void propose_rounds(const Hand& hand) const {
    const int thread = ptx::thread_index();
    const int index = hand.next_item + thread;
    const bool in_round = round_ < rounds_;
    const bool exists = in_round && index < items_.count;
    const int steps = exists ? items_.steps_of(index) : -1;
    // Round by round, the longest first. A gap counts as shorter than any item.
    const int item_key =
        sort_key((round_ * kLengthKeys) + kLengthKeys - 2 - lesser(steps, kLengthKeys - 2));
    memory_.item_keys.set(thread, item_key);
    memory_.load_keys.set(thread, thread < blocks_ ? sort_key(hand.load) : kLastKey);
    ptx::sync_block();

    // The last threads rank the blocks, as they are the likeliest to have no item.
    const bool level = hand.next_item == 0;
    if (const int block = kScheduleThreads - 1 - thread; block < blocks_) {
      const SharedArray<int> keys = memory_.load_keys;
      memory_.block_by_rank.set(level ? block : rank_among(keys, 0, blocks_, keys[block]), block);
    }
    const int rank =
        in_round ? rank_among(memory_.item_keys, round_ * blocks_, blocks_, item_key) : 0;
    ptx::sync_block();

    if (in_round) {
      const int position =
          (round_ * blocks_) + memory_.block_by_rank[round_ % 2 == 0 ? rank : blocks_ - 1 - rank];
      memory_.proposed_steps.set(position, steps);
      WorkItem* target = level && round_ == 0 ? &plan_.lists.blocks[position].first
                                              : plan_.lists.items + hand.next_item + position;
      if (exists) ptx::store_global(target, items_.item(index));
    }
    ptx::sync_block();
  }

  /// Of the item that this thread's block would get in a round, or -1. Only the last has gaps.
  [[nodiscard]] PW_INLINE int proposed_steps(int round) const {
    const int block = ptx::thread_index();
    return block < blocks_ ? memory_.proposed_steps[(round * blocks_) + block] : -1;
  }

  [[nodiscard]] PW_INLINE i64 proposed_cost(int round) const {
    const int steps = proposed_steps(round);
    return steps >= 0 ? items_.cost_of(steps) : 0;
  }

  const KernelPlan& plan_;
  const ItemList& items_;
  const ScheduleMemory& memory_;
  int blocks_;
  int rounds_;
  int round_;  ///< Of this thread's item.
};

}  // namespace pagewarp::attn
