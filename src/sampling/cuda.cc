#include "sampling/cuda.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <string>

#include "runtime/config_text.h"
#include "runtime/cuda_device.h"
#include "runtime/kernel_for.h"
#include "sampling/kernels/shapes.h"

namespace pagewarp::sampling {
namespace {

constexpr std::array kNames = {"test_drafts", "survey", "draw", "settle_rows", "write_rows"};

bool takes_slices(Stage stage) { return stage == Stage::kSurvey || stage == Stage::kWriteRows; }

int threads_of(Stage stage) {
  if (stage == Stage::kTestDrafts) return 32;
  return takes_slices(stage) ? kSliceThreads : kRowThreads;
}

bool takes_rows(Stage stage) { return stage == Stage::kDraw || stage == Stage::kSettleRows; }

bool has_top_p(const Problem& problem) {
  return problem.top_p.tensor.given() || problem.top_p.value < 1;
}

/// Whether a draw may have to total the mass above its tries.
bool shares_tries(const Problem& problem) {
  const bool has_top_k = problem.top_k.value > 0 && !problem.top_k.tensor.given();
  return has_top_p(problem) && !has_top_k && !problem.out.given();
}

/// Whether some row may well need a cut among more chunks than one block should read.
bool likely_searches(const Problem& problem) {
  if (problem.top_k.tensor.given()) return true;
  if (problem.top_k.value > 0) return problem.top_k.value > kMostUnsharedK;
  if (problem.top_p.tensor.given()) return true;
  const bool has_min_p = problem.min_p.tensor.given() || problem.min_p.value > 0;
  if (problem.out.given()) return has_top_p(problem) || has_min_p;
  // A draw searches if all its tries fail.
  return problem.draws * std::pow(1.0 - problem.top_p.value, kTries) > 0.03;
}

/// A crew that is a cluster can share a search, but clusters that fill the GPU start later.
bool takes_clusters(const Problem& problem, const DeviceLimits& limits) {
  const bool few_tries = shares_tries(problem) && problem.draws <= limits.sms / kMaxCrew;
  return limits.hopper_kernels && (likely_searches(problem) || few_tries);
}

/// Blocks that would have idle SMs to run on share the passes over a row. Unless they are a cluster
/// they can share only that of the tries, through the workspace, which has a tally for each row.
int crew_of(const Problem& problem, bool as_cluster, int sms) {
  if (!as_cluster && (!shares_tries(problem) || problem.draws > problem.rows)) return 1;
  const int room = kRowBlocksPerSm * sms / problem.draws;
  // The largest clusters cannot use every SM.
  const int largest = as_cluster && room == kMaxCrew && problem.draws > 1 ? kMaxCrew / 2 : kMaxCrew;
  const int most = std::min(room, problem.chunks / (as_cluster ? 2 * kRowWarps : kBatchChunks));
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(std::clamp(most, 1, largest))));
}

/// As many as leave an SM room for its blocks.
int most_slots(const Problem& problem, const DeviceLimits& limits) {
  const int others =
      RowMemory::kTopsOrLists + (problem.cluster * kMailBytes) + (2 * problem.chunks);
  return std::max((limits.shared_bytes_for(kRowBlocksPerSm) - others) / kSlotBytes, kLeastSlots);
}

void share_out(Problem& problem, const DeviceLimits& limits) {
  const bool as_cluster = takes_clusters(problem, limits);
  const int crew = crew_of(problem, as_cluster, limits.sms);
  problem.crew_shift = log2_of(crew);
  problem.cluster = as_cluster ? crew : 1;
  problem.list_slots = likely_searches(problem) ? most_slots(problem, limits) : kLeastSlots;
  problem.memory = RowMemory::of(problem.chunks, problem.list_slots, problem.cluster);
}

int blocks_of(Stage stage, const Problem& problem) {
  if (takes_slices(stage)) return problem.rows * problem.slices.value;
  return takes_rows(stage) ? problem.draws << problem.crew_shift : problem.rows;
}

}  // namespace

std::span<const Stage> stages_of(Source source, bool writes_rows) {
  static constexpr std::array kVerify = {Stage::kTestDrafts, Stage::kSurvey, Stage::kDraw};
  static constexpr std::array kFilter = {Stage::kSurvey, Stage::kSettleRows, Stage::kWriteRows};
  static constexpr std::array kSample = {Stage::kSurvey, Stage::kDraw};
  if (source == Source::kResidual) return kVerify;
  if (writes_rows) return kFilter;
  return kSample;
}

KernelSource kernel_source(KernelChoice choice, const DeviceLimits& limits) {
  const std::string name = kNames.at(static_cast<std::size_t>(choice.stage));
  const std::string fields =
      field("type", choice.config.type) + field("source", "Source", choice.config.source);
  return {.entry = "sampling_" + name,
          .text = configured_text("sampling", fields, name + ".cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = threads_of(choice.stage),
          .shared_bytes = takes_rows(choice.stage) ? limits.shared_bytes_per_block : 0};
}

void run_on_cuda(int device_index, Config config, Problem problem, Stream stream) {
  CudaDevice& device = CudaDevice::get(device_index);
  share_out(problem, device.usable_limits());
  for (const Stage stage : stages_of(config.source, problem.out.given())) {
    Kernel kernel = kernel_for(device, KernelChoice{config, stage});
    if (takes_rows(stage)) {
      kernel.shared_bytes = problem.memory.bytes;
      kernel.cluster = problem.cluster;
    }
    device.launch(kernel, blocks_of(stage, problem), &problem, stream);
  }
}

}  // namespace pagewarp::sampling
