#include "topk/cuda.h"

#include <algorithm>
#include <bit>
#include <cmath>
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

/// Whether the scores that reach a row's threshold leave ample room in a block's list.
bool candidates_fit(const Problem& problem, int threads) {
  const float stretch = static_cast<float>(problem.columns) / kLeastSample;
  const auto k = static_cast<float>(problem.k);
  const float candidates = k + (kDeviations * std::sqrt(k * stretch)) + (kSpareRanks * stretch);
  return 1.5F * candidates <= static_cast<float>(SharedLayout{threads}.capacity());
}

/// Smaller blocks, of which an SM holds several, fill each other's waits.
Kernel sized_for(Kernel kernel, Element type, const Problem& problem, int sms) {
  const auto needed = static_cast<unsigned>(ceil_div(most_places(type, problem), kKeysPerThread));
  const int threads = std::max(static_cast<int>(std::bit_ceil(needed)), 32);
  if (threads <= kernel.threads) {
    kernel.threads = threads;
    kernel.shared_bytes = SharedLayout{threads}.held_bytes();
  } else if (kernel.threads == kMaxThreads && problem.rows > sms &&
             candidates_fit(problem, kMaxThreads / 2)) {
    kernel.threads /= 2;
    kernel.shared_bytes = (kernel.shared_bytes + SharedLayout::kFixedBytes) / 2;
  }
  return kernel;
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
  const Kernel kernel =
      sized_for(kernel_for(device, KernelChoice{type}), type, problem, device.limits().sms);
  problem.threads = kernel.threads;
  device.launch(kernel, problem.rows, &problem, stream);
}

}  // namespace pagewarp::topk
