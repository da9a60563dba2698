#include "rope/cuda.h"

#include <string>

#include "runtime/config_text.h"
#include "runtime/kernel_for.h"

namespace pagewarp::rope {

KernelSource kernel_source(const Config& config, const DeviceLimits& limits) {
  const std::string fields =
      field("type", config.type) + field("head_dim", config.head_dim) +
      field("rotary_dim", config.rotary_dim) + field("interleaved", config.interleaved) +
      field("run", config.run) + field("table", config.table) +
      field("table_type", config.table_type) + field("q_out_type", config.q_out_type) +
      field("k_out_type", config.k_out_type) + field("value_dim", config.value_dim) +
      field("cache_type", config.cache_type) + field("compute_scales", config.compute_scales);
  return {.entry = "apply_rope",
          .text = configured_text("rope", fields, "rope.cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = RowLanes::kThreads,
          .shared_bytes = config.computed_pairs() * static_cast<int>(sizeof(u64))};
}

void run_on_cuda(int device_index, const Config& config, const HostArgs& args, Stream stream) {
  const Problem& problem = args.problem;
  const RowLanes lanes = config.head_lanes();
  const int blocks = lanes.blocks_for(problem.q.rows) + lanes.blocks_for(problem.k.rows) +
                     config.value_lanes().blocks_for(problem.cache.rows);
  launch_kernel(device_index, config, blocks, args, stream);
}

}  // namespace pagewarp::rope
