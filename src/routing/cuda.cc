#include "routing/cuda.h"

#include <string>

#include "runtime/config_text.h"
#include "runtime/kernel_for.h"

namespace pagewarp::routing {

KernelSource kernel_source(const Config& config, const DeviceLimits& limits) {
  const std::string fields = field("type", config.type) +
                             field("function", "Function", config.function) +
                             field("experts", config.experts) + field("groups", config.groups) +
                             field("biased", config.biased) + field("bias_type", config.bias_type) +
                             field("weight_type", config.weight_type);
  return {.entry = "route_tokens",
          .text = configured_text("routing", fields, "route.cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = 32 * kBlockTokens};
}

void run_on_cuda(int device_index, const Config& config, const Problem& problem, Stream stream) {
  launch_kernel(device_index, config, ceil_div(problem.tokens, kBlockTokens), problem, stream);
}

}  // namespace pagewarp::routing
