// Appending to a cache on a CUDA device.
#pragma once

#include "kv_cache/kernels/append_indexer.h"
#include "kv_cache/kernels/append_mla.h"
#include "kv_cache/kernels/problem.h"
#include "pagewarp/tensor.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::kv_cache {

// These need no GPU.
KernelSource kernel_source(const Config& config, const DeviceLimits& limits);
KernelSource kernel_source(const MlaConfig& config, const DeviceLimits& limits);
KernelSource kernel_source(const IndexerConfig& config, const DeviceLimits& limits);

void run_on_cuda(int device_index, const Config& config, const Problem& problem, Stream stream);
void run_on_cuda(int device_index, const MlaConfig& config, const MlaProblem& problem,
                 Stream stream);
void run_on_cuda(int device_index, const IndexerConfig& config, const IndexerProblem& problem,
                 Stream stream);

}  // namespace pagewarp::kv_cache
