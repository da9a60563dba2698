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
constexpr int kMaxCandidates = 256;
/// On an H100, ranking more, each against each, is slower than a search.
constexpr int kLikelyCandidates = 208;
constexpr int kLeastSlots = 4 * kPassLoads;  ///< Of a thread's list: the scores of one batch.
constexpr int kSlotBytes = 4 * kRowThreads;

/// A top-k up to this very seldom needs a search.
constexpr int most_ranked_k(int chunks) { return lesser(kLikelyCandidates / 2, chunks / 3); }

/// Byte offsets in the shared memory of a row's block.
struct RowMemory {
  static constexpr int kScan = 0;
  static constexpr int kReductions = kScan + 512;
  static constexpr int kCandidateCount = kReductions + (2 * 8 * kRowWarps * 4);
  static constexpr int kSelectedCount = kCandidateCount + 4;
  static constexpr int kChunkPicks = kCandidateCount + 16;
  static constexpr int kPicks = kChunkPicks + 64;
  static constexpr int kNotes = kPicks + 64;
  static constexpr int kNotesBytes = 32;
  static constexpr int kMailBarriers = kNotes + kNotesBytes;
  static constexpr int kOwnMail = kMailBarriers + kMailBarrierBytes;
  static constexpr int kBinsOrCandidates = kOwnMail + kMailBytes;
  /// The lists take the place of the summaries, once the chunks to read are selected.
  static constexpr int kTopsOrLists = kBinsOrCandidates + (4 * kBins);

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
