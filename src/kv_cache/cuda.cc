#include "kv_cache/cuda.h"

#include "runtime/config_text.h"
#include "runtime/cuda_device.h"
#include "runtime/kernel_for.h"

namespace pagewarp::kv_cache {

KernelSource kernel_source(const Config& config, const DeviceLimits& limits) {
  const std::string fields = field("type", config.type) + field("cache_type", config.cache_type) +
                             field("head_dim", config.head_dim) +
                             field("value_dim", config.value_dim) +
                             field("compute_scales", config.compute_scales);
  return {.entry = "append_kv",
          .text = configured_text("kv_cache", fields, "append_kv.cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = RowLanes::kThreads};
}

void run_on_cuda(int device_index, const Config& config, const Problem& problem, Stream stream) {
  CudaDevice& device = CudaDevice::get(device_index);
  device.launch(kernel_for(device, config), config.row_lanes().blocks_for(problem.rows), &problem,
                stream);
}

}  // namespace pagewarp::kv_cache
