#include "merge/cuda.h"

#include "runtime/config_text.h"
#include "runtime/kernel_for.h"

namespace pagewarp::merge {

KernelSource kernel_source(const Config& config, const DeviceLimits& limits) {
  const std::string fields = field("type", config.type) + field("out_type", config.out_type) +
                             field("states", config.states) + field("dim", config.dim) +
                             field("partial", config.partial);
  return {.entry = "merge_states",
          .text = configured_text("merge", fields, "merge_states.cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = RowLanes::kThreads};
}

void run_on_cuda(int device_index, const Config& config, const Problem& problem, Stream stream) {
  launch_kernel(device_index, config, config.row_lanes().blocks_for(problem.rows), problem, stream);
}

}  // namespace pagewarp::merge
