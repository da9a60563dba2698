// Four small kernels that are right, unless their arguments ask for one of these mistakes.
#pragma once

#include "device/types.h"

namespace pagewarp::test {

enum class Mistake : int {
  kNone,

  // Of `reverse`.
  kNoCopyWait,
  kCopyWaitOneGroupShort,
  kNoCommit,
  kNoBarrier,
  kBarrierCountTooHigh,
  kBarrierCountTooLow,
  kBarrierCountsDiffer,
  kBarrierCountNotWholeWarps,
  kLaneLeavesEarly,
  kLaneDiverges,
  kSharedPastEnd,
  kSharedWithoutBase,
  kSharedMisaligned,
  kSharedNeverWritten,
  kGlobalLoadPastEnd,
  kGlobalStorePastEnd,
  kGlobalMisaligned,
  kPrefetchPastEnd,
  kNoWaitForPrevious,
  kLateWaitForPrevious,

  // Of `pipeline`.
  kNoMbarrierInit,
  kMbarrierCountTooHigh,
  kExtraArrival,
  kTooManyBytesExpected,
  kPhaseNeverAwaited,
  kLateFullWait,
  kNoEmptyWait,
  kEarlyRelease,
  kTmaNeverAwaited,
  kTmaMisaligned,
  kTensorMapCopied,
  kReadBeforeWgmmaWait,
  kWgmmaNeverAwaited,
  kNoWgmmaFence,
  kNoProxyFence,
  kOperandRegistersReused,
  kWrongSwizzle,
  kDescriptorsDiffer,
  kDescriptorPastEnd,
  kTooManyRegisters,

  // Of `relay`.
  kPlainArrival,
  kNoFenceAfterLanding,
  kFenceBeforeLanding,
  kArrivalNeverAwaited,
  kRunPastEnd,
  kRunOfOddSize,

  // Of `greet`.
  kNoClusterSync,
  kBlockLeavesEarly,
  kRankPastCluster,
  kNoGreeting,
  kPositionsDescend,
  kSparseLeftRunning,
};

inline constexpr int kReverseThreads = 128;
inline constexpr int kReverseSharedBytes = 2 * 16 * kReverseThreads;

inline constexpr int kPipelineThreads = 256;
inline constexpr int kPipelineSteps = 4;
inline constexpr int kTileBytes = 64 * 128;
inline constexpr int kPipelineSharedBytes = (2 * kTileBytes) + 24;

inline constexpr int kRelayThreads = 384;
inline constexpr int kRelaySharedBytes = kPipelineSharedBytes;

struct MistakeArgs {
  TensorMap map;
  Mistake mistake;
  const u32* in;
  u32* out;

  [[nodiscard]] constexpr bool makes(Mistake which) const { return mistake == which; }

  /// `wrong` under this mistake, and otherwise `right`.
  template <class T>
  [[nodiscard]] constexpr T pick(T right, Mistake which, T wrong) const {
    return makes(which) ? wrong : right;
  }
};

}  // namespace pagewarp::test
