// pagewarp/sampling.h through the FFI. python/pagewarp/_sampling.py passes the same arguments.
#include "pagewarp/sampling.h"

#include <cstdint>
#include <vector>

#include "choice.h"
#include "core/element.h"
#include "export.h"
#include "kernels.h"
#include "sampling/cuda.h"

namespace pagewarp::bindings {
namespace {

ScoreKind read_kind(Arguments& in, const char* name) {
  return read_choice<ScoreKind>(in, name, {"logits", "probs"});
}

PerRow<float> read_real(Arguments& in, const char* name) {
  if (in.next_is_tensor()) return {.tensor = in.tensor(name)};
  return {.value = static_cast<float>(in.real(name, "a float or a tensor"))};
}

PerRow<std::int64_t> read_integer(Arguments& in, const char* name) {
  if (in.next_is_tensor()) return {.tensor = in.tensor(name)};
  return {.value = in.wide_integer(name)};
}

SamplingFilters read_filters(Arguments& in) {
  return {.temperature = read_real(in, "temperature"),
          .top_k = read_integer(in, "top_k"),
          .top_p = read_real(in, "top_p"),
          .min_p = read_real(in, "min_p"),
          .joint = in.flag("joint")};
}

RandomState read_random(Arguments& in) {
  return {.seed = read_integer(in, "seed"),
          .offset = read_integer(in, "offset"),
          .advance = in.flag("advance")};
}

std::int64_t workspace_bytes(Arguments& in) {
  const Device device = in.device("device");
  const std::int64_t rows = in.wide_integer("rows");
  const std::int64_t vocabulary = in.wide_integer("vocabulary");
  return static_cast<std::int64_t>(sampling_workspace_bytes(device, rows, vocabulary));
}

void draw(Arguments& in) {
  const SampleTensors tensors{.scores = in.tensor("scores"),
                              .kind = read_kind(in, "kind"),
                              .rows = in.optional_tensor("rows"),
                              .tokens = in.tensor("out"),
                              .log_probs = in.optional_tensor("log_probs"),
                              .valid = in.optional_tensor("valid"),
                              .workspace = in.optional_tensor("workspace")};
  const SamplingFilters filters = read_filters(in);
  sample(tensors, filters, read_random(in), current_stream(tensors.scores.device));
}

void filter(Arguments& in) {
  const FilterTensors tensors{.scores = in.tensor("scores"),
                              .kind = read_kind(in, "kind"),
                              .out = in.tensor("out"),
                              .out_kind = read_kind(in, "out_kind"),
                              .valid = in.optional_tensor("valid"),
                              .workspace = in.optional_tensor("workspace")};
  filter_scores(tensors, read_filters(in), current_stream(tensors.scores.device));
}

void verify(Arguments& in) {
  const DraftTensors tensors{.draft_probs = in.tensor("draft_probs"),
                             .draft_tokens = in.tensor("draft_tokens"),
                             .target_probs = in.tensor("target_probs"),
                             .tokens = in.tensor("out"),
                             .emitted = in.optional_tensor("emitted"),
                             .accepted = in.optional_tensor("accepted"),
                             .valid = in.optional_tensor("valid"),
                             .workspace = in.optional_tensor("workspace")};
  verify_drafts(tensors, read_random(in), current_stream(tensors.target_probs.device));
}

ffi::Array<ffi::Any> describe(const DeviceLimits& limits, sampling::Config config,
                              bool writes_rows) {
  std::vector<KernelSource> sources;
  for (const sampling::Stage stage : sampling::stages_of(config.source, writes_rows)) {
    sources.push_back(sampling::kernel_source({config, stage}, limits));
  }
  return describe_kernels(sources);
}

template <bool kWritesRows>
ffi::Array<ffi::Any> score_kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  const Element type = element_of(in.dtype("dtype"));
  const bool logits = read_kind(in, "kind") == ScoreKind::kLogits;
  const auto source = logits ? sampling::Source::kLogits : sampling::Source::kProbabilities;
  return describe(limits, {type, source}, kWritesRows);
}

ffi::Array<ffi::Any> draft_kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  return describe(limits, {element_of(in.dtype("dtype")), sampling::Source::kResidual}, false);
}

}  // namespace

PW_EXPORT(sampling_workspace_bytes, "sampling_workspace_bytes", workspace_bytes)
PW_EXPORT(sample, "sample", draw)
PW_EXPORT(filter_scores, "filter_scores", filter)
PW_EXPORT(verify_drafts, "verify_drafts", verify)
PW_EXPORT(sample_kernels, "sample.kernels", score_kernels<false>)
PW_EXPORT(filter_scores_kernels, "filter_scores.kernels", score_kernels<true>)
PW_EXPORT(verify_drafts_kernels, "verify_drafts.kernels", draft_kernels)

}  // namespace pagewarp::bindings
