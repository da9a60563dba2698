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
constexpr int kRowBlocksPerSm = 2;
constexpr int kPassLoads = 4;  ///< Chunks that a warp loads at once.
constexpr int kBatchChunks = kPassLoads * kRowWarps;
constexpr int kBins = 4 * kRowThreads;
constexpr int kMaxCandidates = kRowThreads;

/// Byte offsets in the shared memory of a row's block.
struct RowMemory {
  static constexpr int kScan = 0;
  static constexpr int kReductions = kScan + 512;
  static constexpr int kFoundBin = kReductions + (2 * 8 * kRowWarps * 4);
  static constexpr int kListSize = kFoundBin + 16;
  static constexpr int kChunkPicks = kListSize + 16;
  static constexpr int kPicks = kChunkPicks + 64;
  static constexpr int kNotes = kPicks + 64;
  static constexpr int kNotesBytes = 32;
  static constexpr int kList = kNotes + kNotesBytes;
  static constexpr int kBinsOrRanked = kList + (8 * kMaxCandidates);
  static constexpr int kTops = kBinsOrRanked + (4 * kBins);

  int chunks;

  [[nodiscard]] constexpr int masses() const { return kTops + (4 * chunks); }
  [[nodiscard]] constexpr int selection() const { return masses() + (4 * chunks); }
  [[nodiscard]] constexpr int bytes() const { return selection() + (2 * chunks); }
};

}  // namespace pagewarp::sampling
