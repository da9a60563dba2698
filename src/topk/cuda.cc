#include "topk/cuda.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <string>

#include "device/cluster_mail.h"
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

/// By how many scores a sample may miss the k-th of a row, either way.
float sample_margin(const Problem& problem) {
  const auto columns = static_cast<float>(problem.columns);
  const float k = std::min(static_cast<float>(problem.k), columns);
  const float stretch = columns / kLeastSample;
  return (kDeviations * std::sqrt(k * (1 - (k / columns)) * stretch)) + (kSpareRanks * stretch);
}

/// How many scores of a row are likely to reach its threshold.
float likely_candidates(const Problem& problem) {
  return static_cast<float>(problem.k) + sample_margin(problem);
}

/// Whether they leave ample room in the list of a block of half the size.
bool fits_half_a_list(const Problem& problem) {
  return 1.35F * likely_candidates(problem) <= SharedLayout{kMaxThreads / 2}.capacity();
}

/// How many lists they fill, with the sample's slack.
float lists_of_candidates(const Problem& problem) {
  return 1.125F * likely_candidates(problem) / SharedLayout{kMaxThreads}.capacity();
}

/// Four or eight blocks share a row if their SMs would be idle. On an H100, two save no more than
/// their exchanges cost. So they share it only if its candidates overflow a list, and then if their
/// SMs would be idle too, or if its band overflows a list as well.
int cluster_of(Element type, const Problem& problem, const DeviceLimits& limits) {
  constexpr int kCapacity = SharedLayout{kMaxThreads}.capacity();
  const int useful = 1 << log2_of(ceil_div(most_places(type, problem), kCapacity));
  const int idle = usable_by_large_clusters(limits.sms) / problem.rows;
  const int most = std::min({kMaxCluster, useful, idle});
  if (most >= 4) return static_cast<int>(std::bit_floor(static_cast<unsigned>(most)));
  const float candidates = lists_of_candidates(problem);
  const float fewest = std::min(candidates, 2.5F * sample_margin(problem) / kCapacity);
  if (candidates <= 1 || fewest > 2) return 1;
  return fewest > 1 || 2 * problem.rows <= limits.sms ? 2 : 1;
}

/// Smaller blocks, of which an SM holds several, fill each other's waits.
Kernel kernel_to_launch(CudaDevice& device, Element type, const Problem& problem) {
  // All are loaded at the first call, so that no later shape has to wait for a compile.
  const DeviceLimits limits = device.usable_limits();
  Kernel short_rows = kernel_for(device, KernelChoice{type, Rows::kShort});
  Kernel long_rows = kernel_for(device, KernelChoice{type, Rows::kLong});
  Kernel shared_rows =
      limits.hopper_kernels ? kernel_for(device, KernelChoice{type, Rows::kShared}) : Kernel{};
  short_rows.threads = 32 * std::max(ceil_div(most_places(type, problem), 32 * kKeysPerThread), 1);
  if (short_rows.threads <= kMaxThreads) {
    short_rows.shared_bytes = SharedLayout{short_rows.threads}.held_bytes();
    return short_rows;
  }
  if (limits.hopper_kernels) {
    shared_rows.cluster = cluster_of(type, problem, limits);
    if (shared_rows.cluster > 1 || lists_of_candidates(problem) > 1) return shared_rows;
  }
  if (long_rows.threads == kMaxThreads && problem.rows > limits.sms && fits_half_a_list(problem)) {
    long_rows.threads /= 2;
    long_rows.shared_bytes = (long_rows.shared_bytes + SharedLayout::kFixedBytes) / 2;
  }
  return long_rows;
}

}  // namespace

std::vector<KernelChoice> kernel_choices(Element type, const DeviceLimits& limits) {
  std::vector<KernelChoice> choices = {{type, Rows::kShort}, {type, Rows::kLong}};
  if (limits.hopper_kernels) choices.push_back({type, Rows::kShared});
  return choices;
}

KernelSource kernel_source(KernelChoice choice, const DeviceLimits& limits) {
  const auto fits = [&](int threads, int ring_bytes) {
    return SharedLayout{threads}.streamed_bytes(ring_bytes) <= limits.shared_bytes_per_block;
  };
  const int threads = fits(kMaxThreads, kLeastRingBytes) ? kMaxThreads : kMaxThreads / 2;
  const int ring_bytes = fits(threads, 2 * kLeastRingBytes) ? 2 * kLeastRingBytes : kLeastRingBytes;
  const bool long_rows = choice.rows != Rows::kShort;
  const std::string fields = field("type", choice.type) + field("ring_bytes", ring_bytes) +
                             field("long_rows", long_rows) +
                             field("clustered", choice.rows == Rows::kShared);
  return {.entry = "top_k",
          .text = configured_text("topk", fields, "top_k.cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = long_rows ? threads : kMaxThreads,
          .shared_bytes = long_rows ? SharedLayout{threads}.streamed_bytes(ring_bytes)
                                    : SharedLayout{kMaxThreads}.held_bytes()};
}

void run_on_cuda(int device_index, Element type, Problem problem, Stream stream) {
  CudaDevice& device = CudaDevice::get(device_index);
  const Kernel kernel = kernel_to_launch(device, type, problem);
  problem.threads = kernel.threads;
  problem.cluster_shift = log2_of(kernel.cluster);
  device.launch(kernel, problem.rows * kernel.cluster, &problem, stream);
}

}  // namespace pagewarp::topk
