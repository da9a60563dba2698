#include "routing/run.h"

#include <string>

#include "routing/cpu.h"
#include "runtime/config_text.h"
#include "runtime/cuda_device.h"
#include "runtime/kernel_for.h"

namespace pagewarp {
namespace routing {

KernelSource kernel_source(const Config& config, const DeviceLimits& limits) {
  const std::string fields = field("type", config.type) + ".function = Function(" +
                             literal(static_cast<int>(config.function)) + "), " +
                             field("experts", config.experts) + field("groups", config.groups) +
                             field("biased", config.biased) + field("bias_type", config.bias_type) +
                             field("weight_type", config.weight_type);
  return {.entry = "route_tokens",
          .text = configured_text("routing", fields, "route.cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = 32 * kBlockTokens};
}

void run(const Routing& routing, Stream stream) {
  const auto& [place, config, problem] = routing;
  if (problem.tokens == 0) return;
  if (place.kind == DeviceKind::kCpu) {
    run_on_cpu(config, problem);
    return;
  }
  CudaDevice& device = CudaDevice::get(place.index);
  device.launch(kernel_for(device, config), ceil_div(problem.tokens, kBlockTokens), &problem,
                stream);
}

}  // namespace routing

void route_tokens(const RoutingTensors& tensors, const RoutingOptions& options, Stream stream) {
  routing::run(routing::check_routing(Checker{"route_tokens"}, tensors, options), stream);
}

}  // namespace pagewarp
