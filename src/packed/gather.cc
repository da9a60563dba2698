#include "packed/gather.h"

#include "core/threads.h"
#include "runtime/cuda_device.h"
#include "runtime/kernel_for.h"

namespace pagewarp::packed {

KernelSource kernel_source(GatherKernel /*kernel*/, const DeviceLimits& limits) {
  return {.entry = "packed_gather",
          .text = "#include \"packed/kernels/gather.cuh\"\n",
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = kGatherThreads};
}

void gather_columns(Device device, const Gather& gather, Stream stream) {
  if (device.kind == DeviceKind::kCuda) {
    CudaDevice& gpu = CudaDevice::get(device.index);
    gpu.launch(kernel_for(gpu, GatherKernel{}),
               ceil_div(gather.tokens, kGatherTokens) * gather.column_blocks(), &gather, stream);
    return;
  }
  parallel_for(gather.tokens, [&](i64 token) {
    const u16* row = gather.activations + (token * gather.token_stride);
    u16* out = gather.out + (token * gather.sorted_depth);
    for (int place = 0; place < gather.sorted_depth; ++place) {
      out[place] = gather.has(gather.order[place]) ? row[gather.order[place]] : u16{0};
    }
  });
}

}  // namespace pagewarp::packed
