// The indexer's logits and schedule on a CUDA device.
#pragma once

#include "indexer/kernels/problem.h"
#include "pagewarp/tensor.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::indexer {

/// There is only one schedule kernel.
struct ScheduleConfig {
  friend bool operator==(ScheduleConfig, ScheduleConfig) = default;
};

// These two need no GPU.

KernelSource kernel_source(const Config& config, const DeviceLimits& limits);
KernelSource kernel_source(ScheduleConfig config, const DeviceLimits& limits);

void run_on_cuda(int device_index, Form form, const Problem& problem, Stream stream);
void run_on_cuda(int device_index, const ScheduleProblem& problem, Stream stream);

}  // namespace pagewarp::indexer
