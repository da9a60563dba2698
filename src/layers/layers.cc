// The public norms, gates and quantisers: check the arguments, then hand them to a back end.
#include "pagewarp/layers.h"

#include "layers/checks.h"
#include "layers/cpu.h"
#include "layers/cuda.h"

namespace pagewarp {
namespace {

void run(const layers::Layer& layer, Device device, Stream stream) {
  if (layer.problem.rows == 0) return;
  if (device.kind == DeviceKind::kCpu) {
    layers::run_on_cpu(layer.config, layer.problem);
  } else {
    layers::run_on_cuda(device.index, layer.config, layer.problem, stream);
  }
}

}  // namespace

void norm(const NormTensors& tensors, const LayerOutput& out, const NormOptions& options,
          Stream stream) {
  run(layers::check_norm(Checker{"norm"}, tensors, out, options), tensors.x.device, stream);
}

void gated_activation(const TensorView& x, const LayerOutput& out, Activation activation,
                      Stream stream) {
  run(layers::check_gate(Checker{"gated_activation"}, x, out, activation), x.device, stream);
}

void quantize(const TensorView& x, const LayerOutput& out, Stream stream) {
  run(layers::check_quantize(Checker{"quantize"}, x, out), x.device, stream);
}

}  // namespace pagewarp
