// The public `apply_rope`: check the arguments, then hand them to the device's back end.
#include "pagewarp/rope.h"

#include "rope/checks.h"
#include "rope/cpu.h"
#include "rope/cuda.h"

namespace pagewarp {
namespace {

void run(const RopeTensors& tensors, const RopeCache* cache, const RopeOptions& options,
         Stream stream) {
  rope::HostArgs args;
  const rope::Config config =
      rope::check_rope(Checker{"apply_rope"}, tensors, cache, options, args);
  if (args.problem.q.rows == 0 && args.problem.k.rows == 0) return;
  if (tensors.q.device.kind == DeviceKind::kCpu) {
    rope::run_on_cpu(config, args);
  } else {
    rope::run_on_cuda(tensors.q.device.index, config, args, stream);
  }
}

}  // namespace

void apply_rope(const RopeTensors& tensors, const RopeOptions& options, Stream stream) {
  run(tensors, nullptr, options, stream);
}

void apply_rope(const RopeTensors& tensors, const RopeCache& cache, const RopeOptions& options,
                Stream stream) {
  run(tensors, &cache, options, stream);
}

}  // namespace pagewarp
