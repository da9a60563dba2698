// Adds the splits of a tile within the cluster that has them, so that no second kernel is needed.
//
// The blocks share out the tile's warps. Once no block needs its stages, each warp sends its sums
// into the stages of the block that owns it, whose same warp adds them in the order of the splits.
#pragma once

#include "device/ptx/cluster_send.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/hopper_stages.cuh"
#include "gemm/kernels/sum_bits.cuh"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

constexpr bool kMaySumInCluster = !kGrouped && kCluster == 1;

class ClusterSum {
 public:
  /// One thread calls this, before it publishes the block's barriers.
  static PW_INLINE void initialize(const Division& division) {
    const Divisor& splits = division.splits;
    const int rank = ptx::block_index() - (splits.quotient(ptx::block_index()) * splits.value);
    const int owned = splits.quotient(kWarps - rank + splits.value - 1);
    ptx::mbarrier_init(barrier(), 1);
    ptx::mbarrier_arrive_expecting(barrier(), owned * (splits.value - 1) * kWarpBytes);
  }

  /// Every multiplying warp calls this. True if this block owns it, and `sums` are now whole.
  template <class Sum>
  static PW_INLINE bool add(const Divisor& splits, int split, int warp,
                            Sum (&sums)[kSlabs][kColumns / 2]) {
    const int first = splits.quotient(warp) * splits.value;
    const int owner = warp - first;
    const auto address = [&](int from, int i) {
      return ptx::shared_base() + ((first + from) * kWarpBytes) + (128 * i) + (16 * lane_index());
    };
    const auto sum = [&](int i) -> Sum& { return sums[i / (kColumns / 2)][i % (kColumns / 2)]; };

    ptx::meet_cluster();
    PW_UNROLL
    for (int i = 0; i < kSums; i += 4) {
      Vector<u32, 4> bits;
      PW_UNROLL
      for (int j = 0; j < 4; ++j) bits.at[j] = bits_of_sum(sum(i + j));
      if (split == owner) {
        ptx::store_shared(address(split, i), bits);
      } else {
        ptx::send_to(owner, address(split, i), bits, barrier());
      }
    }
    if (split != owner) return false;

    PW_UNROLL
    for (int i = 0; i < kSums; ++i) sum(i) = 0;
    ptx::mbarrier_wait(barrier(), 0);
    PW_NO_UNROLL
    for (int from = 0; from < splits.value; ++from) {
      PW_UNROLL
      for (int i = 0; i < kSums; i += 4) {
        const auto bits = ptx::load_shared<Vector<u32, 4>>(address(from, i));
        PW_UNROLL
        for (int j = 0; j < 4; ++j) add_bits(sum(i + j), bits.at[j]);
      }
    }
    return true;
  }

 private:
  static constexpr int kWarps = kLayout.math_warps();
  static constexpr int kWarpBytes = kLayout.warp_sum_bytes();
  static constexpr int kSums = kSlabs * kColumns / 2;

  static PW_INLINE ptx::SharedAddress barrier() {
    constexpr int kOffset = kLayout.sum_barrier();
    return ptx::shared_base() + kOffset;
  }
};

}  // namespace pagewarp::gemm
