// Finds where the largest keys of a set end, by histograms over an ever narrower range of keys.
//
// A set of keys is any object with `for_each_key(low, high, visit)`, which calls `visit(key)` for
// the calling thread's share. It may leave out keys that are not from `low` to `high`.
#pragma once

#include "device/block_scan.cuh"
#include "device/block_sums.cuh"
#include "device/cluster_bins.cuh"
#include "device/cluster_mail.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"

namespace pagewarp {

/// The wanted keys are all those above `high`, and `take` of the `count` from `low` to `high`.
struct KeyCut {
  u32 low;
  u32 high;
  int take;
  int count;
};

/// Every thread of a block calls each member.
class KeySearch {
 public:
  /// Four bins a thread, after one for the keys out of range and the result of a round.
  static constexpr int shared_bytes(int threads) { return kHeadBytes + (16 * threads); }

  /// A block-wide barrier must follow.
  PW_INLINE KeySearch(ptx::SharedAddress shared, BlockSums& sums) : shared_(shared), sums_(sums) {
    ptx::store_shared(own_bins(), Four{});
  }

  /// The cut of the `take` largest among the keys from `low` to `high`, of which there are at least
  /// so many. Either its `count` is at most `slack` above its `take`, or its keys are all equal.
  /// The keys are those of all the blocks of `cluster`.
  template <class Keys>
  PW_INLINE KeyCut find(Cluster& cluster, const Keys& keys, u32 low, u32 high, int take,
                        int slack = 0) {
    KeyCut cut{low, high, take, 0};
    PW_NO_UNROLL
    while (true) {
      cut = narrow(cluster, keys, cut);
      if (cut.low == cut.high || cut.count - cut.take <= slack) return cut;
    }
  }

 private:
  using Four = Vector<int, 4>;
  static constexpr int kHeadBytes = 32;

  [[nodiscard]] PW_INLINE SharedArray<int> bins() const { return {shared_ + kHeadBytes}; }
  [[nodiscard]] PW_INLINE ptx::SharedAddress own_bins() const {
    return bins().address(4 * ptx::thread_index());
  }

  /// Bins count down from `cut.high`. They are zero before and after.
  template <class Keys>
  PW_INLINE KeyCut narrow(Cluster& cluster, const Keys& keys, const KeyCut& cut) {
    const u32 span = cut.high - cut.low;
    const u32 half_of_bins = 2 * sums_.threads();  // Only a power of two of them is used.
    const int shift = greater(ptx::leading_zeros(half_of_bins) - ptx::leading_zeros(span), 0);
    keys.for_each_key(cut.low, cut.high, [&](u32 key) {
      const u32 depth = cut.high - key;
      // An increment cannot be predicated, and those of a warp to one address cost as much as one.
      const int bin = depth <= span ? static_cast<int>(depth >> shift) : -1;
      ptx::atomic_add_shared(bins().address(bin), 1);
    });
    ptx::sync_block();
    const FoundBin found =
        cluster.size() > 1 ? find_bin(cluster, {bins().base}, cut.take) : find_own_bin(cut.take);
    const u32 high = cut.high - (static_cast<u32>(found.index) << shift);
    return {high - lesser(high - cut.low, (1U << shift) - 1), high, static_cast<int>(found.left),
            static_cast<int>(found.amount)};
  }

  PW_INLINE FoundBin find_own_bin(int take) {
    publish_bin(take);
    ptx::sync_block();
    return ptx::load_shared<FoundBin>(shared_);
  }

  /// Stores the bin that holds key number `take`, that key's number in it, and its count.
  PW_INLINE void publish_bin(int take) {
    const auto counts = ptx::load_shared<Four>(own_bins());
    ptx::store_shared(own_bins(), Four{});
    const int own = counts.at[0] + counts.at[1] + counts.at[2] + counts.at[3];
    take -= sums_.scan(own).before;
    if (take <= 0 || take > own) return;
    Four found{};
    PW_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (take > 0) found = {{(4 * ptx::thread_index()) + i, take, counts.at[i], 0}};
      take -= counts.at[i];
    }
    ptx::store_shared(shared_, found);
  }

  ptx::SharedAddress shared_;
  BlockSums& sums_;
};

}  // namespace pagewarp
