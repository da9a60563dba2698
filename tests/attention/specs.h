// The specs and GPUs that tests of kernel choice range over.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "pagewarp/attention.h"
#include "runtime/device_limits.h"

namespace pagewarp::attn {

/// Has its defaults filled in, and needs both kernels.
constexpr AttentionSpec kMixedSpec{.dtype = DType::kBFloat16,
                                   .query_heads = 32,
                                   .kv_heads = 8,
                                   .head_dim = 128,
                                   .page_size = 16,
                                   .max_requests = 64,
                                   .max_query_tokens = 2048,
                                   .max_query_len = 2048,
                                   .value_dim = 128,
                                   .kv_dtype = DType::kBFloat16,
                                   .out_dtype = DType::kBFloat16};

/// Every architecture with every kernel set, without repeats.
inline std::vector<DeviceLimits> every_gpu() {
  const std::vector archs = {80, 86, 87, 89, 90, 100, 103, 110, 120, 121};
  std::vector<std::string> kernel_sets = {"auto", "portable"};
  for (const int arch : archs) kernel_sets.push_back("portable:sm_" + std::to_string(arch));
  std::vector<DeviceLimits> gpus;
  for (const int arch : archs) {
    for (const std::string& kernel_set : kernel_sets) {
      const DeviceLimits gpu = apply_kernel_set(limits_of_arch(arch), kernel_set);
      if (std::ranges::find(gpus, gpu) == gpus.end()) gpus.push_back(gpu);
    }
  }
  return gpus;
}

}  // namespace pagewarp::attn
