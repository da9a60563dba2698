// The shared memory through which the blocks of a cluster exchange sums.
#pragma once

namespace pagewarp {

constexpr int kMaxCluster = 8;
constexpr int kClusterBlockWarps = 16;  ///< Of each block.
constexpr int kMailBarrierBytes = 32;

/// For each block of the cluster: two boxes with a letter from each warp, and one with 32 words.
constexpr int kMailBytes = (2 * 16 * kClusterBlockWarps) + (4 * 32);

}  // namespace pagewarp
