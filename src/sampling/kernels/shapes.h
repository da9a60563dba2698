// The sizes of the sampling kernels. None depends on the batch, so no sum's order does.
#pragma once

#include "device/cluster_mail.h"
#include "device/types.h"

namespace pagewarp::sampling {

constexpr int kChunk = 128;  ///< Scores that share a summary: four for each lane of a warp.

// Kernels that give a block to each slice of a row.
constexpr int kSliceThreads = 256;
constexpr int kSliceLoads = 4;
constexpr int kSlice = 4 * kSliceLoads * kSliceThreads;

// Kernels that give a block to each row or draw.
constexpr int kRowThreads = 32 * kClusterBlockWarps;
constexpr int kRowWarps = kRowThreads / 32;
constexpr int kRowBlocksPerSm = 2;
constexpr int kPassLoads = 4;  ///< Chunks that a warp loads at once.
constexpr int kBatchChunks = kPassLoads * kRowWarps;
constexpr int kBins = 4 * kRowThreads;
constexpr int kLeastSlots = 4 * kPassLoads;  ///< Of a thread's list: the scores of one batch.
constexpr int kSlotBytes = 4 * kRowThreads;

/// On an H100, one block reads so many chunks in the time that a cluster takes to share them.
constexpr int kMostUnsharedChunks = 2 * kBatchChunks;
constexpr int kMostUnsharedK = 7 * kMostUnsharedChunks / 8;  ///< It seldom selects more chunks.

/// Byte offsets in the shared memory of a row's block.
struct RowMemory {
  static constexpr int kScan = 0;
  static constexpr int kReductions = kScan + 512;
  static constexpr int kSelectedCount = kReductions + (2 * 8 * kRowWarps * 4);
  static constexpr int kChunkPicks = kSelectedCount + 16;
  static constexpr int kPicks = kChunkPicks + 64;
  static constexpr int kNotes = kPicks + 64;
  static constexpr int kNotesBytes = 32;
  static constexpr int kMailBarriers = kNotes + kNotesBytes;
  static constexpr int kFoundBin = kMailBarriers + kMailBarrierBytes;
  static constexpr int kSums = kFoundBin + 16;
  static constexpr int kHistogram = kSums + 256;
  /// The lists take the place of the summaries, once the chunks to read are selected.
  static constexpr int kTopsOrLists = kHistogram + (4 * kBins);

  int masses;
  int mail;
  int selection;
  int bytes;

  static constexpr RowMemory of(int chunks, int list_slots, int cluster) {
    const int mail = kTopsOrLists + greater(round_up(8 * chunks, 16), kSlotBytes * list_slots);
    const int selection = mail + (cluster * kMailBytes);
    return {kTopsOrLists + (4 * chunks), mail, selection, selection + (2 * chunks)};
  }
};

}  // namespace pagewarp::sampling
