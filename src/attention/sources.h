// The programs that NVRTC compiles for attention.
#pragma once

#include "attention/kernels/config.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::attn {

KernelSource schedule_source(const DeviceLimits& limits);
KernelSource kernel_source(const KernelConfig& config, const DeviceLimits& limits);

}  // namespace pagewarp::attn
