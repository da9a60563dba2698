// The sizes of the sampling kernels. None depends on the batch, so no sum's order does.
#pragma once

#include "device/types.h"

namespace pagewarp::sampling {

constexpr int kChunk = 128;  ///< Scores that share a summary: four for each lane of a warp.

// Kernels that give a block to each slice of a row.
constexpr int kSliceThreads = 256;
constexpr int kSliceLoads = 4;
constexpr int kSlice = 4 * kSliceLoads * kSliceThreads;

// Kernels that give a block to each row or draw.
constexpr int kRowThreads = 512;
constexpr int kRowWarps = kRowThreads / 32;
constexpr int kBins = 4 * kRowThreads;
constexpr int kMaxCandidates = kRowThreads;

/// Byte offsets in the shared memory of a row's block.
struct RowMemory {
  static constexpr int kScan = 0;
  static constexpr int kReductions = kScan + 512;
  static constexpr int kFoundBin = kReductions + (2 * 8 * kRowWarps * 4);
  static constexpr int kCandidateCount = kFoundBin + 16;
  static constexpr int kChunkPicks = kCandidateCount + 16;
  static constexpr int kPicks = kChunkPicks + 64;
  static constexpr int kCandidates = kPicks + 64;
  static constexpr int kBinsOrRanked = kCandidates + (8 * kMaxCandidates);
  static constexpr int kTops = kBinsOrRanked + (4 * kBins);

  int chunks;

  [[nodiscard]] constexpr int masses() const { return kTops + (4 * chunks); }
  [[nodiscard]] constexpr int selection() const { return masses() + (4 * chunks); }
  [[nodiscard]] constexpr int bytes() const { return selection() + (2 * chunks); }
};

}  // namespace pagewarp::sampling
