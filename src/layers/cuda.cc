#include "layers/cuda.h"

#include <string>

#include "layers/kernels/shape.h"
#include "runtime/config_text.h"
#include "runtime/cuda_device.h"
#include "runtime/kernel_for.h"

namespace pagewarp::layers {

KernelSource kernel_source(const Config& config, const DeviceLimits& limits) {
  const std::string fields = field("operation", "Operation", config.operation) +
                             field("type", config.type) + field("width", config.width) +
                             field("run", config.run) + field("format", "Format", config.format) +
                             field("scaling", "Scaling", config.scaling) +
                             field("residual", config.residual) + field("weights", config.weights) +
                             field("weight_type", config.weight_type);
  const Shape shape = shape_of(config);
  return {.entry = "layer",
          .text = configured_text("layers", fields, "layer.cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = shape.threads(),
          .shared_bytes = shape.shared_bytes()};
}

void run_on_cuda(int device_index, const Config& config, const Problem& problem, Stream stream) {
  CudaDevice& device = CudaDevice::get(device_index);
  const auto launch = [&](const Config& chosen) {
    device.launch(kernel_for(device, chosen), shape_of(chosen).blocks_for(problem.rows), &problem,
                  stream);
  };
  if (config.scaling == Scaling::kTensor) device.zero(problem.scales.data, sizeof(float), stream);
  launch(config);
  if (config.scaling == Scaling::kTensor) launch(config.with_given_scale());
}

}  // namespace pagewarp::layers
