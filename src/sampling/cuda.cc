#include "sampling/cuda.h"

#include <algorithm>
#include <array>
#include <bit>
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

int shared_bytes_of(Stage stage, int chunks) {
  return stage == Stage::kDraw || stage == Stage::kSettleRows ? RowMemory{chunks}.bytes() : 0;
}

/// Top-p without top-k may read a row again. Blocks that would have idle SMs to run on share that
/// pass. The workspace has a tally for each row, so more draws than rows work alone.
int crew_shift_of(const Problem& problem, int sms) {
  const bool has_top_p = problem.top_p.tensor.given() || problem.top_p.value < 1;
  const bool has_top_k = problem.top_k.value > 0 && !problem.top_k.tensor.given();
  if (!has_top_p || has_top_k || problem.out.given() || problem.draws > problem.rows) return 0;
  const int most = std::min(kRowBlocksPerSm * sms / problem.draws, problem.chunks / kBatchChunks);
  return std::countr_zero(std::bit_floor(static_cast<unsigned>(std::clamp(most, 1, kMaxCrew))));
}

int blocks_of(Stage stage, const Problem& problem) {
  if (takes_slices(stage)) return problem.rows * problem.slices.value;
  return stage == Stage::kDraw ? problem.draws << problem.crew_shift : problem.rows;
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
          .shared_bytes = shared_bytes_of(choice.stage, kMaxVocabulary / kChunk)};
}

void run_on_cuda(int device_index, Config config, Problem problem, Stream stream) {
  CudaDevice& device = CudaDevice::get(device_index);
  problem.crew_shift = crew_shift_of(problem, device.limits().sms);
  for (const Stage stage : stages_of(config.source, problem.out.given())) {
    Kernel kernel = kernel_for(device, KernelChoice{config, stage});
    kernel.shared_bytes = shared_bytes_of(stage, problem.chunks);
    device.launch(kernel, blocks_of(stage, problem), &problem, stream);
  }
}

}  // namespace pagewarp::sampling
