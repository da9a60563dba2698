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
  i64 load = 0;       ///< Their cost.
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
      : plan_(plan), items_(items), memory_(memory), part_(part), blocks_(blocks), seat_(blocks) {}

  /// Deals rounds until one would carry a block's load past `most`.
  [[nodiscard]] PW_INLINE Hand deal(i64 most) {
    const bool is_block = ptx::thread_index() < blocks_;
    if (ptx::thread_index() == 0) memory_.fitting_rounds.set(0, seat_.rounds);
    store_keys(0, 0);
    Hand hand;
    PW_NO_UNROLL
    for (int dealt = 0, kept = seat_.rounds;
         kept == seat_.rounds && hand.next_item < items_.count;) {
      const int rank = sort_rounds(hand.next_item);
      const Share share = is_block ? share_of(rank, hand.load, most) : Share{};
      store_keys(hand.next_item + (seat_.rounds * blocks_), share.loads[kRounds - 1]);
      kept = memory_.fitting_rounds[0];
      if (is_block) take(share, dealt, kept, hand);
      dealt += kept;
      hand.next_item = dealt * blocks_;
    }
    return hand;
  }

 private:
  static constexpr int kRounds = Seat::kMostRounds;
  /// Only the last rounds need the exact order, as they make up for the others.
  static constexpr int kExactRounds = 3;

  /// What a block would get in each round of a turn, or -1, and its load after that.
  struct Share {
    int items[kRounds];
    i64 loads[kRounds];
  };

  /// Prepares the turn that starts at `first_item`, when this thread's block has `load`.
  PW_INLINE void store_keys(int first_item, i64 load) {
    const int index = first_item + (seat_.round * blocks_) + seat_.number;
    const bool exists = seat_.taken && index < items_.count;
    own_ = exists ? Offer{index, items_.steps_of(index)} : Offer{-1, -1};
    item_key_ = seat_.store_key(memory_.item_keys, Seat::kLargestValue - 1 - own_.steps);
    load_key_ = seat_.store_key(memory_.load_keys, load);
    ptx::sync_block();
  }

  /// Sorts each round of the turn, the longest item first and gaps last. Returns the rank of this
  /// thread's block by load.
  [[nodiscard]] PW_INLINE int sort_rounds(int first_item) const {
    const bool exact = items_.count - first_item <= kExactRounds * blocks_;
    int rank = seat_.number;
    if (seat_.taken) {
      const int place = own_.item < 0 ? rank : seat_.rank(memory_.item_keys, item_key_, exact);
      memory_.offers.set((seat_.round * blocks_) + place, own_);
      if (seat_.round == 0 && first_item > 0)
        rank = seat_.rank(memory_.load_keys, load_key_, exact);
    }
    ptx::sync_block();
    return rank;
  }

  /// It also lowers `fitting_rounds` to those that keep the load within `most`.
  [[nodiscard]] PW_INLINE Share share_of(int rank, i64 load, i64 most) const {
    Share share;
    int fitting = 0;
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const int place = (i * blocks_) + (i % 2 == 0 ? rank : blocks_ - 1 - rank);
      const Offer offer = i < seat_.rounds ? memory_.offers[place] : Offer{-1, -1};
      load += offer.item < 0 ? 0 : items_.cost_of(offer.steps);
      share.items[i] = offer.item;
      share.loads[i] = load;
      fitting += load <= most ? 1 : 0;
    }
    if (fitting < seat_.rounds) ptx::atomic_min_shared(memory_.fitting_rounds.base, fitting);
    return share;
  }

  /// Keeps the first `kept` rounds of a turn that follows `dealt` rounds.
  PW_INLINE void take(const Share& share, int dealt, int kept, Hand& hand) const {
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      if (i >= kept || share.items[i] < 0) continue;
      hand.load = share.loads[i];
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
  Seat seat_;
  // Of this thread in the next turn.
  Offer own_{};
  int item_key_ = 0;
  int load_key_ = 0;
};

}  // namespace pagewarp::attn
