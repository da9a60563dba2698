// The threads and shared memory of the Hopper kernel. Host and device use the same definition.
#pragma once

#include "device/types.h"
#include "gemm/kernels/problem.h"

namespace pagewarp::gemm {

/// Each multiplying warp turns its output round in this much shared memory.
constexpr int kStagingBytes = 2048;
constexpr int kTermStages = 2;

struct HopperLayout {
  Shape shape;
  bool has_terms;  ///< Experts have none, which can leave room for another stage.

  [[nodiscard]] constexpr int math_warps() const { return 4 * shape.warpgroups; }
  [[nodiscard]] constexpr int threads() const { return 128 * (shape.warpgroups + 1); }
  [[nodiscard]] constexpr int term_bytes() const {
    return has_terms ? (shape.tile_tokens() * 8) + (shape.tile_channels() * 12) : 0;
  }
  [[nodiscard]] constexpr int staging_bytes() const {
    return shape.token_rows ? kStagingBytes : lesser(kStagingBytes, shape.columns * 32);
  }
  [[nodiscard]] constexpr int warp_sum_bytes() const { return shape.slabs * shape.columns * 64; }
  /// What a block receives, in place of its stages, if a cluster adds up so many splits.
  [[nodiscard]] constexpr int received_bytes(int splits) const {
    return round_up(math_warps(), splits) * warp_sum_bytes();
  }

  // Offsets, after the stages.
  [[nodiscard]] constexpr int staging() const { return shape.stages * shape.stage_bytes(); }
  [[nodiscard]] constexpr int terms() const { return staging() + (math_warps() * staging_bytes()); }
  [[nodiscard]] constexpr int barriers() const { return terms() + (kTermStages * term_bytes()); }
  [[nodiscard]] constexpr int term_barriers() const { return barriers() + (16 * shape.stages); }
  [[nodiscard]] constexpr int sum_barrier() const { return term_barriers() + (16 * kTermStages); }
  [[nodiscard]] constexpr int shared_bytes() const { return sum_barrier() + 8; }
};

}  // namespace pagewarp::gemm
