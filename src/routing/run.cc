#include "routing/run.h"

#include "routing/cpu.h"
#include "routing/cuda.h"

namespace pagewarp {

void routing::run(const Routing& routing, Stream stream) {
  const auto& [device, config, problem] = routing;
  if (problem.tokens == 0) return;
  if (device.kind == DeviceKind::kCpu) {
    run_on_cpu(config, problem);
  } else {
    run_on_cuda(device.index, config, problem, stream);
  }
}

void route_tokens(const RoutingTensors& tensors, const RoutingOptions& options, Stream stream) {
  routing::run(routing::check_routing(Checker{"route_tokens"}, tensors, options), stream);
}

}  // namespace pagewarp
