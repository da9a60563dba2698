// The gather that act-order needs, on any device.
#pragma once

#include "packed/kernels/problem.h"
#include "pagewarp/tensor.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::packed {

struct GatherKernel {
  friend constexpr bool operator==(GatherKernel, GatherKernel) = default;
};

KernelSource kernel_source(GatherKernel kernel, const DeviceLimits& limits);

void gather_columns(Device device, const Gather& gather, Stream stream);

}  // namespace pagewarp::packed
