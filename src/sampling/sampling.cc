#include "pagewarp/sampling.h"

#include "core/element.h"
#include "sampling/checks.h"
#include "sampling/cpu.h"
#include "sampling/cuda.h"

namespace pagewarp {
namespace {

using sampling::Source;

Source source_of(ScoreKind kind) {
  return kind == ScoreKind::kLogits ? Source::kLogits : Source::kProbabilities;
}

void run(const sampling::Problem& problem, const TensorView& scores, Source source, Stream stream) {
  if (problem.draws == 0) return;
  const sampling::Config config{element_of(scores.dtype), source};
  if (scores.device.kind == DeviceKind::kCpu) {
    sampling::run_on_cpu(config, problem);
  } else {
    sampling::run_on_cuda(scores.device.index, config, problem, stream);
  }
}

}  // namespace

std::size_t sampling_workspace_bytes(Device device, std::int64_t rows, std::int64_t vocabulary) {
  return sampling::workspace_bytes(Checker{"sampling_workspace_bytes"}, device, rows, vocabulary);
}

void sample(const SampleTensors& tensors, const SamplingFilters& filters, const RandomState& random,
            Stream stream) {
  run(sampling::check_sample(Checker{"sample"}, tensors, filters, random), tensors.scores,
      source_of(tensors.kind), stream);
}

void filter_scores(const FilterTensors& tensors, const SamplingFilters& filters, Stream stream) {
  run(sampling::check_filter(Checker{"filter_scores"}, tensors, filters), tensors.scores,
      source_of(tensors.kind), stream);
}

void verify_drafts(const DraftTensors& tensors, const RandomState& random, Stream stream) {
  run(sampling::check_drafts(Checker{"verify_drafts"}, tensors, random), tensors.target_probs,
      Source::kResidual, stream);
}

}  // namespace pagewarp
