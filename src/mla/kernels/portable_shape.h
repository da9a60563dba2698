// The block of the portable MLA kernel, for host and device.
#pragma once

#include "mla/kernels/problem.h"

namespace pagewarp::mla {

constexpr int kPortableTileRows = 32;
constexpr int kPortableThreads = 256;

/// Two stages of this many keys are the most that the 99 KB of sm_86 hold.
constexpr int kPortableStageKeys = 32;
constexpr int kPortableStageBytes = kPortableStageKeys * (kLatentDim + kRopeDim) * 2;

/// Each warp has float scores for 16 rows and the keys of a stage.
constexpr int kPortableScoreBytes = (kPortableThreads / 32) * 16 * kPortableStageKeys * 4;

/// The stages, the warps' partial scores, and a byte for each key that says whether it exists.
constexpr int kPortableSharedBytes =
    (2 * kPortableStageBytes) + kPortableScoreBytes + (2 * kPortableStageKeys);

}  // namespace pagewarp::mla
