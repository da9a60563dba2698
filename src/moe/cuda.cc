#include "moe/cuda.h"

#include <string>

#include "device/span.h"
#include "runtime/config_text.h"
#include "runtime/cuda_device.h"
#include "runtime/kernel_for.h"

namespace pagewarp::moe {

KernelSource kernel_source(const Config& config, const DeviceLimits& limits) {
  const bool combines = config.step == Step::kCombine;
  const std::string name = combines ? "combine" : "scatter";
  const std::string fields = field("step", "Step", config.step) + field("type", config.type);
  return {.entry = "moe_" + name,
          .text = configured_text("moe", fields, name + ".cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = combines ? kCombineThreads : kScatterThreads,
          .shared_bytes = combines ? 0 : kScatterSharedBytes};
}

void run_on_cuda(int device_index, const Config& config, const Scatter& scatter, Stream stream) {
  CudaDevice& device = CudaDevice::get(device_index);
  const int sms = device.limits().sms;
  const int waves = ceil_div(scatter.tokens, sms * (kScatterThreads / scatter.token_picks));
  const ScatterArgs args{
      .scatter = scatter,
      .block_tokens = ceil_div(scatter.tokens, sms * waves),
      .token_spans = Divisor::of(round_up(scatter.width, gemm::kScaleBlock) / kSpanColumns)};
  device.launch(kernel_for(device, config), ceil_div(scatter.tokens, args.block_tokens), &args,
                stream);
}

void run_on_cuda(int device_index, const Config& config, const Combine& combine, Stream stream) {
  CudaDevice& device = CudaDevice::get(device_index);
  const int token_blocks = ceil_div(combine.width, kCombineThreads * kSpanColumns);
  const CombineArgs args{combine, Divisor::of(token_blocks)};
  device.launch(kernel_for(device, config), combine.tokens * token_blocks, &args, stream);
}

}  // namespace pagewarp::moe
