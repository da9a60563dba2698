// Routing on a CUDA device.
#pragma once

#include "pagewarp/tensor.h"
#include "routing/kernels/problem.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::routing {

/// It needs no GPU.
KernelSource kernel_source(const Config& config, const DeviceLimits& limits);

void run_on_cuda(int device_index, const Config& config, const Problem& problem, Stream stream);

}  // namespace pagewarp::routing
