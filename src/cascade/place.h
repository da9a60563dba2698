// Runs a Placement, on a CUDA device or on the CPU.
#pragma once

#include "cascade/kernels/placement.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::cascade {

/// It needs no GPU. The kernel takes a Placement, and a thread for each of its tokens.
KernelSource place_source(const DeviceLimits& limits);

void place_on_cpu(const Placement& placement);

}  // namespace pagewarp::cascade
