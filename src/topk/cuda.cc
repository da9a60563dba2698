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
Kernel kernel_to_launch(CudaDevice& device, Element type, const Problem& problem) {
  // Both are loaded at the first call, so that no later shape has to wait for a compile.
  Kernel short_rows = kernel_for(device, KernelChoice{type, false});
  Kernel long_rows = kernel_for(device, KernelChoice{type, true});
  const auto needed = static_cast<unsigned>(ceil_div(most_places(type, problem), kKeysPerThread));
  short_rows.threads = std::max(static_cast<int>(std::bit_ceil(needed)), 32);
  if (short_rows.threads <= kMaxThreads) {
    short_rows.shared_bytes = SharedLayout{short_rows.threads}.held_bytes();
    return short_rows;
  }
  if (long_rows.threads == kMaxThreads && problem.rows > device.limits().sms &&
      candidates_fit(problem, kMaxThreads / 2)) {
    long_rows.threads /= 2;
    long_rows.shared_bytes = (long_rows.shared_bytes + SharedLayout::kFixedBytes) / 2;
  }
  return long_rows;
}

}  // namespace

KernelSource kernel_source(KernelChoice choice, const DeviceLimits& limits) {
  const auto fits = [&](int threads, int ring_bytes) {
    return SharedLayout{threads}.streamed_bytes(ring_bytes) <= limits.shared_bytes_per_block;
  };
  const int threads = fits(kMaxThreads, kLeastRingBytes) ? kMaxThreads : kMaxThreads / 2;
  const int ring_bytes = fits(threads, 2 * kLeastRingBytes) ? 2 * kLeastRingBytes : kLeastRingBytes;
  const std::string fields = field("type", choice.type) + field("ring_bytes", ring_bytes) +
                             field("long_rows", choice.long_rows);
  return {.entry = "top_k",
          .text = configured_text("topk", fields, "top_k.cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = choice.long_rows ? threads : kMaxThreads,
          .shared_bytes = choice.long_rows ? SharedLayout{threads}.streamed_bytes(ring_bytes)
                                           : SharedLayout{kMaxThreads}.held_bytes()};
}

void run_on_cuda(int device_index, Element type, Problem problem, Stream stream) {
  CudaDevice& device = CudaDevice::get(device_index);
  const Kernel kernel = kernel_to_launch(device, type, problem);
  problem.threads = kernel.threads;
  device.launch(kernel, problem.rows, &problem, stream);
}

}  // namespace pagewarp::topk
