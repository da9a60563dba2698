// Finds where the largest keys of a set end, by histograms over an ever narrower range of keys.
//
// A set of keys is any object with `for_each(visit)`, which calls `visit(key)` for the calling
// thread's share. It is walked once a round.
#pragma once

#include "device/block_scan.cuh"
#include "device/block_sums.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp {

/// The wanted keys are all those above `high`, and `take` of the `count` from `low` to `high`.
struct KeyCut {
  u32 low;
  u32 high;
  int take;
  int count;
};

/// Every thread of a block calls each member. The block's size is a power of two.
class KeySearch {
 public:
  static constexpr int kScratchBytes = 32 + (32 * 4);
  static constexpr int kBinBytesPerThread = 16;

  /// A block-wide barrier must follow.
  PW_INLINE KeySearch(ptx::SharedAddress scratch, ptx::SharedAddress bins, BlockSums& sums)
      : scratch_(scratch), bins_{bins}, sums_(sums) {
    ptx::store_shared(own_bins(), Bins{});
  }

  /// The cut of the `take` largest among the keys from `low` to `high`, of which there are at least
  /// so many. Either its `count` is at most `slack` above its `take`, or its keys are all equal.
  template <class Keys>
  PW_INLINE KeyCut find(Keys& keys, u32 low, u32 high, int take, int slack = 0) {
    KeyCut cut{low, high, take, 0};
    PW_NO_UNROLL
    while (true) {
      cut = narrow(keys, cut);
      if (cut.low == cut.high || cut.count - cut.take <= slack) return cut;
      if (cut.count <= 32) return rank_few(keys, cut);
    }
  }

 private:
  using Bins = Vector<int, 4>;

  struct alignas(16) Found {
    int bin;
    int take;
    int count;
  };

  [[nodiscard]] PW_INLINE ptx::SharedAddress own_bins() const {
    return bins_.address(4 * ptx::thread_index());
  }

  /// The length of the list of `rank_few`.
  [[nodiscard]] PW_INLINE ptx::SharedAddress listed() const { return scratch_ + 16; }

  /// Bins count down from `cut.high`. They are zero before and after.
  template <class Keys>
  PW_INLINE KeyCut narrow(Keys& keys, const KeyCut& cut) {
    const u32 span = cut.high - cut.low;
    const u32 last_bin = (4 * sums_.threads()) - 1;
    const int shift = greater(ptx::leading_zeros(last_bin) - ptx::leading_zeros(span), 0);
    keys.for_each([&](u32 key) {
      const u32 depth = cut.high - key;
      if (depth <= span) ptx::atomic_add_shared(bins_.address(static_cast<int>(depth >> shift)), 1);
    });
    ptx::sync_block();
    const Found found = find_bin(cut.take);
    const u32 high = cut.high - (static_cast<u32>(found.bin) << shift);
    return {high - lesser(high - cut.low, (1U << shift) - 1), high, found.take, found.count};
  }

  PW_INLINE Found find_bin(int take) {
    const auto bins = ptx::load_shared<Bins>(own_bins());
    ptx::store_shared(own_bins(), Bins{});
    const int own = bins.at[0] + bins.at[1] + bins.at[2] + bins.at[3];
    take -= sums_.scan(own).before;
    if (take > 0 && take <= own) {
      Found found{};
      PW_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (take > 0) found = {(4 * ptx::thread_index()) + i, take, bins.at[i]};
        take -= bins.at[i];
      }
      ptx::store_shared(scratch_, found);
      ptx::store_shared(listed(), 0);
    }
    ptx::sync_block();
    return ptx::load_shared<Found>(scratch_);
  }

  /// Lists the keys of a cut that has at most 32, and has each warp rank them, one in a lane.
  template <class Keys>
  PW_INLINE KeyCut rank_few(Keys& keys, const KeyCut& cut) {
    const SharedArray<u32> list{scratch_ + 32};
    keys.for_each([&](u32 key) {
      if (cut.high - key <= cut.high - cut.low) list.set(ptx::atomic_add_shared(listed(), 1), key);
    });
    ptx::sync_block();
    const bool holds_key = lane_index() < cut.count;
    const u32 own = list[holds_key ? lane_index() : 0];
    int above = 0;
    for (int i = 0; i < cut.count; ++i) above += list[i] > own ? 1 : 0;
    const int most_above = ptx::max_of_lanes(above < cut.take ? above : 0);
    const bool is_last = holds_key && above == most_above;
    const u32 last = ptx::shuffle(own, ptx::first_lane(is_last));
    return {last, last, cut.take - most_above, ptx::count_bits(ptx::lanes_where(is_last))};
  }

  ptx::SharedAddress scratch_;
  SharedArray<int> bins_;
  BlockSums& sums_;
};

}  // namespace pagewarp
