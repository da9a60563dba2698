// Rotary embeddings on a CUDA device.
#pragma once

#include "pagewarp/tensor.h"
#include "rope/checks.h"
#include "rope/kernels/problem.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::rope {

/// It needs no GPU.
KernelSource kernel_source(const Config& config, const DeviceLimits& limits);

void run_on_cuda(int device_index, const Config& config, const HostArgs& args, Stream stream);

}  // namespace pagewarp::rope
