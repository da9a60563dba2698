// A histogram that a block fills, or each block of a cluster in its own shared memory.
#pragma once

#include "device/block_scan.cuh"
#include "device/block_sums.cuh"
#include "device/cluster_mail.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp {

/// Where a running total, from the first bin on, reaches a limit.
struct alignas(16) FoundBin {
  int index;   ///< -1 if it never does.
  u32 left;    ///< Of the limit, after the earlier bins.
  u32 amount;  ///< Of this bin.
};

/// For a bin in each lane. The whole warp calls it.
PW_INLINE FoundBin find_among_lanes(u32 amount, u32 limit) {
  const u32 through = sum_through_lane(amount);
  const int lane = ptx::first_lane(through >= limit);
  return {lane, limit - ptx::shuffle(through - amount, lane & 31), ptx::shuffle(amount, lane & 31)};
}

/// The same for groups of 32 bins, whose sums in each block are in `letters`.
PW_INLINE FoundBin find_group(const Cluster& cluster, SharedArray<Letter> letters, u32 limit) {
  const SharedArray<Vector<u32, 2>> pairs{letters.base};
  u32 first = 0;
  u32 both = 0;
  cluster.for_each_rank([&](int rank) {
    const auto pair = pairs[(32 * rank) + lane_index()];
    first += pair.at[0];
    both += pair.at[0] + pair.at[1];
  });
  const FoundBin pair = find_among_lanes(both, limit);
  first = ptx::shuffle(first, pair.index & 31);
  if (first < pair.left) return {(2 * pair.index) + 1, pair.left - first, pair.amount - first};
  return {2 * pair.index, pair.left, first};
}

/// Every thread of the cluster calls it, after a block-wide barrier, and gets the same result.
/// There are four bins for each thread of a block, and they add up to less than 2^32. It leaves
/// them zero, and ready to be filled.
PW_INLINE FoundBin find_bin(Cluster& cluster, SharedArray<u32> bins, u32 limit) {
  Letter own;  // A bin of each of this warp's groups.
  PW_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int bin = (32 * ((4 * (ptx::thread_index() >> 5)) + i)) + lane_index();
    own.at[i] = bins[bin];
    bins.set(bin, 0);
  }
  const FoundBin group = find_group(cluster, cluster.exchange_sums(own), limit);
  if (group.index < 0) return {-1, 0, 0};
  u32 amount = 0;
  PW_UNROLL
  for (int i = 0; i < 4; ++i) amount |= own.at[i] & ((group.index & 3) == i ? ~0U : 0);
  const FoundBin bin = find_among_lanes(cluster.sum_across(group.index >> 2, amount), group.left);
  return {(32 * group.index) + bin.index, bin.left, bin.amount};
}

/// The same for a block by itself. `result` is where it passes the bin to its threads.
PW_INLINE FoundBin find_own_bin(BlockSums& sums, SharedArray<u32> bins, u32 limit,
                                ptx::SharedAddress result) {
  const int first = 4 * ptx::thread_index();
  const auto amounts = ptx::load_shared<Vector<u32, 4>>(bins.address(first));
  ptx::store_shared(bins.address(first), Vector<u32, 4>{});
  const u32 own = amounts.at[0] + amounts.at[1] + amounts.at[2] + amounts.at[3];
  const auto [before, total] = sums.scan(own);
  if (before < limit && limit - before <= own) {
    FoundBin found{first, limit - before, amounts.at[0]};
    PW_UNROLL
    for (int i = 1; i < 4; ++i) {
      if (found.left > found.amount) found = {first + i, found.left - found.amount, amounts.at[i]};
    }
    ptx::store_shared(result, found);
  }
  ptx::sync_block();
  return total < limit ? FoundBin{-1, 0, 0} : ptx::load_shared<FoundBin>(result);
}

}  // namespace pagewarp
