// How the threads of a row's block combine their values.
#pragma once

#include "device/block_scan.cuh"
#include "device/block_sums.cuh"
#include "device/cluster_mail.cuh"
#include "device/order_key.h"
#include "sampling/kernels/problem.h"
#include "sampling/kernels/shapes.h"

namespace pagewarp::sampling {

template <class T>
PW_INLINE SharedArray<T> shared_at(int offset) {
  return {ptx::shared_base() + offset};
}

/// Whether a row may have work for more than the first block of a cluster.
PW_INLINE bool needs_cluster(const RowFilters& filters) {
  if (filters.greedy) return false;
  if (filters.top_k > 0) return filters.top_k > kMostUnsharedK;
  return filters.top_p < 1 || filters.min_p > 0;
}

/// If it is not `needed`, only the first block calls this.
PW_INLINE Cluster assemble_cluster(const Problem& problem, bool needed) {
  const ptx::SharedAddress shared = ptx::shared_base();
  return Cluster::assemble(needed ? problem.cluster : 1, shared + RowMemory::kMailBarriers,
                           shared + problem.memory.mail);
}

/// For one scan of 32-bit values, which a block-wide barrier must follow.
PW_INLINE BlockSums brief_sums() { return {ptx::shared_base() + RowMemory::kSums, kRowThreads}; }

// For any number but NaN.

PW_INLINE u32 key_of(float score) {
  const u32 bits = ptx::bits_of(score);
  return static_cast<int>(bits) < 0 ? 0U - bits : bits | 0x80000000U;
}

PW_INLINE float score_of_key(u32 key) {
  return ptx::float_from_bits(OrderKey<Element::kF32>::bits(key));
}

/// Every thread calls each member, which is also a block-wide barrier. After a barrier of any other
/// kind, a new Team may take over, which frees the registers of the old one.
class Team {
 public:
  PW_INLINE Team() : scan_(ptx::shared_base() + RowMemory::kScan) {}

  PW_INLINE Prefix<u64> scan(u64 value) { return scan_.sum(value); }

  template <int kCount>
  PW_INLINE void sum(u32 (&values)[kCount]) {
    reduce(values, [](u32 value) -> u32 { return ptx::sum_of_lanes(static_cast<int>(value)); });
  }

  template <int kCount>
  PW_INLINE void max(u32 (&values)[kCount]) {
    reduce(values, [](u32 value) {
      return static_cast<u32>(ptx::max_of_lanes(static_cast<int>(value ^ kSign))) ^ kSign;
    });
  }

 private:
  static constexpr u32 kSign = 0x80000000U;
  static constexpr int kMostValues = 8;

  /// 0 changes no result of `over_lanes`.
  template <int kCount, class OverLanes>
  PW_INLINE void reduce(u32 (&values)[kCount], OverLanes over_lanes) {
    static_assert(kCount <= kMostValues);
    // Two buffers take turns, so one barrier keeps writers off what is being read.
    half_ ^= kMostValues * kRowWarps * 4;
    const auto parts = shared_at<u32>(RowMemory::kReductions + half_);
    PW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const u32 part = over_lanes(values[i]);
      if (lane_index() == 0) parts.set((i * kRowWarps) + (ptx::thread_index() >> 5), part);
    }
    ptx::sync_block();
    PW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] = over_lanes(lane_index() < kRowWarps ? parts[(i * kRowWarps) + lane_index()] : 0);
    }
  }

  BlockScan<kRowThreads> scan_;
  int half_ = 0;
};

}  // namespace pagewarp::sampling
