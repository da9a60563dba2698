// When a grouped product takes on the work of its neighbours. It needs no GPU.
#pragma once

#include "gemm/kernels/problem.h"
#include "runtime/device_limits.h"

namespace pagewarp::gemm {

/// What is left of `wanted` in a kernel of this config, whose tile it never changes.
Fusion possible_fusion(const Config& config, int channels, const DeviceLimits& limits,
                       Fusion wanted);

}  // namespace pagewarp::gemm
