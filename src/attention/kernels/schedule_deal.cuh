// Dealing wide items whole, one to each block in a round, the longest to the least loaded.
// Blocks then work on neighbouring items at any time, and share their keys in L2.
#pragma once

#include "attention/kernels/schedule_items.cuh"
#include "attention/kernels/schedule_memory.cuh"
#include "attention/kernels/schedule_ranks.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"

namespace pagewarp::attn {

/// What has been dealt.
struct Hand {
  int next_item = 0;  ///< The first that no block has got.
  int items = 0;      ///< Of this thread's block.
  int room = 0;       ///< What their cost leaves of the target, as the dealer scales them.
  /// One of them that is not listed yet, or -1. Listing it last keeps no other thread waiting.
  int held_item = -1;
  int held_round = 0;

  PW_INLINE void list_held(const WorkLists& lists, const ItemList& all, int blocks) const {
    if (held_item < 0) return;
    const int block = ptx::thread_index();
    ptx::store_global(
        held_round == 0 ? &lists.blocks[block].first : lists.items + (held_round * blocks) + block,
        all.item(held_item));
  }
};

/// Each thread takes an item, so a turn deals several rounds. They alternate in direction, which
/// keeps the loads level.
class Dealer {
 public:
  PW_INLINE Dealer(const KernelPlan& plan, const ItemList& items, const ScheduleMemory& memory,
                   ListPart part, int blocks)
      : plan_(plan),
        items_(items),
        memory_(memory),
        part_(part),
        blocks_(blocks),
        scale_(lesser(ratio(kMostTarget, ratio(items.total_cost, blocks)), 1.0F)),
        target_(static_cast<int>(ratio(items.total_cost, blocks) * scale_) + 1),
        block_seat_(ptx::thread_index(), blocks, 1),
        item_seat_(kScheduleThreads - 1 - ptx::thread_index(), blocks, kRounds) {}

  /// Deals rounds until one would carry a block further past the target than a split costs.
  [[nodiscard]] PW_INLINE Hand deal() {
    const int rounds = item_seat_.rounds;
    if (ptx::thread_index() == 0) memory_.fitting_rounds.set(0, rounds);
    Hand hand{.room = block_seat_.taken ? target_ : 0};
    store_keys(0, hand.room);
    PW_NO_UNROLL
    for (int dealt = 0, kept = rounds; kept == rounds && hand.next_item < items_.count;) {
      const int rank = sort_rounds(hand.next_item);
      const Share share = block_seat_.taken ? share_of(rank, hand.room) : Share{};
      store_keys(hand.next_item + (rounds * blocks_), share.rooms[kRounds - 1]);
      kept = memory_.fitting_rounds[0];
      if (block_seat_.taken) take(share, dealt, kept, hand);
      dealt += kept;
      hand.next_item = dealt * blocks_;
    }
    return hand;
  }

 private:
  static constexpr int kRounds = 3;  ///< Of a turn, at most.
  /// Only the last rounds need the exact order, as they make up for the others.
  static constexpr int kExactRounds = 3;
  static constexpr int kMostTarget = Seat::kLargestValue / 2;

  /// What a block would get in each round of a turn, or -1, and its room after that.
  struct Share {
    int items[kRounds];
    int rooms[kRounds];
  };

  [[nodiscard]] PW_INLINE Offer offer_of(int index) const {
    const float cost = (static_cast<float>(items_.steps_of(index)) * CostModel::kStepCost) +
                       static_cast<float>(plan_.cost.item);
    return {index, static_cast<int>(clamp(cost * scale_, 1.0F, float{Seat::kLargestValue}))};
  }

  /// Prepares the turn that starts at `first_item`, when this thread's block has `room`.
  PW_INLINE void store_keys(int first_item, int room) {
    if (block_seat_.exists) {
      load_key_ =
          block_seat_.store_key(memory_.load_keys, lesser(target_ - room, Seat::kLargestValue));
    }
    if (item_seat_.exists) {
      const int index = first_item + (item_seat_.round * blocks_) + item_seat_.number;
      own_ = item_seat_.taken && index < items_.count ? offer_of(index) : Offer{};
      item_key_ = item_seat_.store_key(memory_.item_keys, Seat::kLargestValue - own_.cost);
    }
    ptx::sync_block();
  }

  /// Sorts each round of the turn, the longest item first and gaps last. Returns the rank of this
  /// thread's block by load.
  [[nodiscard]] PW_INLINE int sort_rounds(int first_item) const {
    const bool exact = items_.count - first_item <= kExactRounds * blocks_;
    if (item_seat_.taken) {
      const int place =
          own_.item < 0 ? item_seat_.number : item_seat_.rank(memory_.item_keys, item_key_, exact);
      memory_.offers.set((item_seat_.round * blocks_) + place, own_);
    }
    int rank = block_seat_.number;
    if (block_seat_.taken && first_item > 0)
      rank = block_seat_.rank(memory_.load_keys, load_key_, exact);
    ptx::sync_block();
    return rank;
  }

  /// It also lowers `fitting_rounds` to those for which this thread's block has room.
  [[nodiscard]] PW_INLINE Share share_of(int rank, int room) const {
    Share share;
    int fitting = 0;
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const int place = (i * blocks_) + (i % 2 == 0 ? rank : blocks_ - 1 - rank);
      const Offer offer = i < item_seat_.rounds ? memory_.offers[place] : Offer{};
      room -= offer.cost;
      share.items[i] = offer.item;
      share.rooms[i] = room;
      fitting += room >= -plan_.cost.split ? 1 : 0;
    }
    if (fitting < item_seat_.rounds) ptx::atomic_min_shared(memory_.fitting_rounds.base, fitting);
    return share;
  }

  /// Keeps the first `kept` rounds of a turn that follows `dealt` rounds.
  PW_INLINE void take(const Share& share, int dealt, int kept, Hand& hand) const {
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      if (i >= kept || share.items[i] < 0) continue;
      hand.room = share.rooms[i];
      ++hand.items;
      if (!part_.has(dealt + i)) continue;
      hand.list_held(plan_.lists, items_, blocks_);
      hand.held_item = share.items[i];
      hand.held_round = dealt + i;
    }
  }

  const KernelPlan& plan_;
  const ItemList& items_;
  const ScheduleMemory& memory_;
  ListPart part_;
  int blocks_;
  float scale_;  ///< Of costs. It is below 1 only if their sums would not fit in a key.
  int target_;   ///< Of each block's cost.
  Seat block_seat_;
  Seat item_seat_;  ///< These start at the last thread, so that few threads have both kinds.
  // Of this thread in the next turn.
  Offer own_;
  int item_key_ = 0;
  int load_key_ = 0;
};

}  // namespace pagewarp::attn
