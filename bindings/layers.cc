// pagewarp/layers.h through the FFI. python/pagewarp/_layers.py passes the same arguments.
#include "pagewarp/layers.h"

#include <string>
#include <vector>

#include "choice.h"
#include "core/element.h"
#include "device/span.h"
#include "export.h"
#include "kernels.h"
#include "layers/checks.h"
#include "layers/cuda.h"

namespace pagewarp::bindings {
namespace {

LayerOutput read_output(Arguments& in) {
  return {.values = in.tensor("out"),
          .scale = in.scale("scale"),
          .scales = in.optional_tensor("scales"),
          .power_of_two_scales = in.flag("power_of_two_scales")};
}

void run_norm(Arguments& in) {
  const NormTensors tensors{.x = in.tensor("x"),
                            .residual = in.optional_tensor("residual"),
                            .weight = in.optional_tensor("weight"),
                            .bias = in.optional_tensor("bias")};
  const NormOptions options{.kind = read_choice<NormKind>(in, "kind", {"rms", "layer"}),
                            .eps = static_cast<float>(in.real("eps")),
                            .weight_offset = static_cast<float>(in.real("weight_offset"))};
  norm(tensors, read_output(in), options, current_stream(tensors.x.device));
}

void run_gate(Arguments& in) {
  const TensorView x = in.tensor("x");
  const Activation activation = read_activation(in);
  gated_activation(x, read_output(in), activation, current_stream(x.device));
}

void run_quantize(Arguments& in) {
  const TensorView x = in.tensor("x");
  quantize(x, read_output(in), current_stream(x.device));
}

/// The kernels of a valid call whose rows are as aligned as their width allows.
ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  layers::Config config{};
  config.operation = read_choice<layers::Operation>(
      in, "operation", {"rms", "layer", "silu", "gelu", "gelu_tanh", "quantize"});
  config.type = element_of(in.dtype("dtype"));
  config.width = in.integer("width");
  in.check().range("width", config.width, 1, layers::kMaxWidth);
  config.run = run_dividing(config.width);
  config.format = layers::format_of(in.dtype("out_dtype"));
  config.scaling = read_choice<layers::Scaling>(in, "scaling", {"given", "row", "group", "tensor"});
  config.residual = in.flag("residual");
  config.weights = in.integer("weights");
  config.weight_type = element_of(in.dtype("weight_dtype"));
  std::vector sources{layers::kernel_source(config, limits)};
  if (config.scaling == layers::Scaling::kTensor) {
    sources.push_back(layers::kernel_source(config.with_given_scale(), limits));
  }
  return describe_kernels(sources);
}

}  // namespace

PW_EXPORT(norm, "norm", run_norm)
PW_EXPORT(gated_activation, "gated_activation", run_gate)
PW_EXPORT(quantize, "quantize", run_quantize)
PW_EXPORT(layer_kernels, "layer.kernels", kernels)

}  // namespace pagewarp::bindings
