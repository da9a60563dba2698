// What the tests pass to their kernels. A program holds many cases, so that few are compiled.
#pragma once

#include "device/types.h"

namespace pagewarp::test {

enum class Case : int {
  kIndices,
  kShuffles,
  kWideShuffle,
  kVote,
  kSyncWarp,
  kSyncBlock,
  kSyncAfterExit,
  kNamedBarriers,
  kSharedVectors,
  kSharedAtomics,
  kGlobalOr,
  kLastBlockSums,
  kAddToPrevious,
  kArithmetic,
  kSpecialFunctions,
  kPack,
  kCopyAsync,
  kLoadMatrices,
  kMma,
  kMbarrier,
  kTma,
  kWgmmaShared,
  kWgmmaTransposed,
  kWgmmaRegisters,
  kWgmmaWidest,
  kWgmmaGroups,
};

inline constexpr int kThreads = 128;
inline constexpr int kRegisterThreads = 384;
inline constexpr int kSharedBytes = 96 << 10;
inline constexpr int kHandovers = 5;
inline constexpr int kWgmmaSteps = 8;

struct Args {
  TensorMap map;
  Case which;
  Element type;
  const u32* in;
  u32* out;
  int in_words;
  int out_words;

  int coordinates[4];
  int target_offset;

  // With start addresses that count from the base of shared memory.
  u64 a_descriptors[kWgmmaSteps];
  u64 b_descriptors[kWgmmaSteps];
};

}  // namespace pagewarp::test
