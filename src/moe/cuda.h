// The two ends of a layer of experts on a CUDA device.
#pragma once

#include "moe/kernels/problem.h"
#include "pagewarp/tensor.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::moe {

/// It needs no GPU.
KernelSource kernel_source(const Config& config, const DeviceLimits& limits);

void run_on_cuda(int device_index, const Config& config, const Scatter& scatter, Stream stream);
void run_on_cuda(int device_index, const Config& config, const Combine& combine, Stream stream);

}  // namespace pagewarp::moe
