// What the tests pass to their kernels. A program holds many cases, so that few are compiled.
#pragma once

#include "device/types.h"

namespace pagewarp::test {

enum class Case : int {
  kIndices,
  kShuffles,
  kWideShuffle,
  kVote,
  kFirstLane,
  kLaneSummaries,
  kBitCounts,
  kSyncWarp,
  kSyncBlock,
  kSyncAfterExit,
  kNamedBarriers,
  kAllAtBarrier,
  kSharedVectors,
  kSharedAtomics,
  kGlobalOr,
  kGlobalMax,
  kLastBlockSums,
  kAddToPrevious,
  kArithmetic,
  kPack,
  kCopyAsync,
  kCopyAsyncHalf,
  kCopyAsyncWord,
  kLoadMatrices,
  kMma,
  kMmaInt8,
  kMmaSparse,
  kMbarrier,
  kArriveAfterCopies,
  kStoreMatrices,
  kStoreTransposed,
  kTma,
  kTmaCopy,
  kTmaCopyStreaming,
  kWgmmaShared,
  kWgmmaTransposed,
  kWgmmaRegisters,
  kWgmmaWidest,
  kWgmmaGroups,
  kWgmmaInt8,
  kWgmmaInt8Registers,
  kWgmmaSparse,
  kWgmmaSparseShared,
  kExp2,
  kLog2,
  kReciprocal,
  kTanh,
  kSin,
  kCos,
  kBuiltin,
  kFloatFromF16,
  kMultiplyPairs,
  kFmaPairs,
  kSubtractPairs,
  kAndOr,
  kPermuteBytes,
  kBlendBits,
  kRelu,
  kMultiplySaturated,
  kF16PairFromE4M3,
  kPackFp8,
  kWidenToF16,
  kWidenToBF16,
  kRoundToFp8,
  kRoundPair,
  kToFloats,
  kFromFloats,
};

enum class Builtin : u32 {
  kExp,
  kExp2,
  kLog,
  kLog2,
  kLog1p,
  kTanh,
  kSqrt,
  kRsqrt,
  kFabs,
  kFmin,
  kFmax,
  kFma,
  kPow,
  kSin,
  kCos,
  kErf,
  kFloor,
  kIntegerMin,
  kIntegerMax,
  kIntegerAbs,
  kOverloads,
  kFastExp,
  kCount,
};

inline constexpr int kThreads = 128;
inline constexpr int kRegisterThreads = 384;
inline constexpr int kSharedBytes = 96 << 10;
inline constexpr int kHandovers = 5;
inline constexpr int kWgmmaSteps = 8;
inline constexpr int kSparseSteps = kWgmmaSteps / 2;
inline constexpr int kSharedBoxWords = 512;  ///< Of the two boxes that a cluster shares.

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
