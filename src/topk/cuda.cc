#include "topk/cuda.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>

#include "runtime/config_text.h"
#include "runtime/cuda_device.h"
#include "runtime/kernel_for.h"

namespace pagewarp::topk {
namespace {

constexpr int kLeastRingBytes = 4096;

/// The most places that a row takes, counted from the 16-byte boundary before it.
int most_places(Element type, const Problem& problem) {
  const auto address = reinterpret_cast<std::uintptr_t>(problem.scores.data);
  const bool aligned = address % 16 == 0 && problem.scores.stride_bytes % 16 == 0;
  return problem.columns + (aligned ? 0 : (16 / element_bytes(type)) - 1);
}

}  // namespace

KernelSource kernel_source(KernelChoice choice, const DeviceLimits& limits) {
  const auto fits = [&](int threads, int ring_bytes) {
    return SharedLayout{threads}.streamed_bytes(ring_bytes) <= limits.shared_bytes_per_block;
  };
  const int threads = fits(kMaxThreads, kLeastRingBytes) ? kMaxThreads : kMaxThreads / 2;
  const int ring_bytes = fits(threads, 2 * kLeastRingBytes) ? 2 * kLeastRingBytes : kLeastRingBytes;
  const std::string fields = field("type", choice.type) + field("ring_bytes", ring_bytes);
  return {.entry = "top_k",
          .text = configured_text("topk", fields, "top_k.cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = threads,
          .shared_bytes = SharedLayout{threads}.streamed_bytes(ring_bytes)};
}

void run_on_cuda(int device_index, Element type, Problem problem, Stream stream) {
  CudaDevice& device = CudaDevice::get(device_index);
  Kernel kernel = kernel_for(device, KernelChoice{type});
  // Rows that fit in registers take smaller blocks, of which an SM holds several.
  const auto needed = static_cast<unsigned>(ceil_div(most_places(type, problem), kKeysPerThread));
  const int threads = std::max(static_cast<int>(std::bit_ceil(needed)), 32);
  if (threads <= kernel.threads) {
    kernel.threads = threads;
    kernel.shared_bytes = SharedLayout{threads}.held_bytes();
  }
  problem.threads = kernel.threads;
  device.launch(kernel, problem.rows, &problem, stream);
}

}  // namespace pagewarp::topk
