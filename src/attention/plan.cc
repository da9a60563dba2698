// The public attention API: check the arguments, then hand them to the device's back end.
#include <memory>
#include <optional>

#include "attention/backend.h"
#include "attention/check_batch.h"
#include "attention/check_options.h"
#include "attention/check_spec.h"
#include "attention/checks.h"
#include "attention/cpu.h"
#include "attention/cuda.h"
#include "attention/plan_state.h"
#include "pagewarp/attention.h"
#include "trace/record.h"

namespace pagewarp {
namespace {

static_assert(attn::kBadPageId == kStatusBadPageId && attn::kBadKvLength == kStatusBadKvLength &&
              attn::kBadQueryRange == kStatusBadQueryRange &&
              attn::kNotScheduled == kStatusNotScheduled && attn::kBadMask == kStatusBadMask);

bool on_cpu(const AttentionSpec& spec) { return spec.device.kind == DeviceKind::kCpu; }

WorkspaceSize workspace_size(const AttentionSpec& spec) {
  return on_cpu(spec) ? WorkspaceSize{} : attn::cuda_workspace_size(spec);
}

std::unique_ptr<attn::Backend> make_backend(const Checker& check, const AttentionSpec& spec,
                                            const TensorView& workspace) {
  const std::size_t bytes = check.workspace(workspace, spec.device, workspace_size(spec).minimum);
  return on_cpu(spec) ? attn::make_cpu_backend(spec)
                      : attn::make_cuda_backend(spec, workspace.data, bytes);
}

}  // namespace

struct AttentionPlan::State {
  AttentionSpec spec;
  std::unique_ptr<attn::Backend> backend;
  std::optional<attn::BatchIndex> batch;  ///< Of the last schedule.
};

WorkspaceSize attention_workspace_size(const AttentionSpec& spec) {
  return workspace_size(attn::check_spec(Checker{"attention.workspace_size"}, spec));
}

AttentionPlan::AttentionPlan(const AttentionSpec& spec, const TensorView& workspace)
    : state_(std::make_unique<State>()) {
  const Checker check{"attention.plan"};
  state_->spec = attn::check_spec(check, spec);
  state_->backend = make_backend(check, state_->spec, workspace);
}

AttentionPlan::AttentionPlan(AttentionPlan&&) noexcept = default;
AttentionPlan& AttentionPlan::operator=(AttentionPlan&&) noexcept = default;
AttentionPlan::~AttentionPlan() = default;

void AttentionPlan::schedule(const TensorView& query_indptr, const KvIndex& kv,
                             const ScheduleHints& hints, Stream stream) {
  const Checker check{"attention.schedule"};
  State& state = attn::live(check, state_);
  const attn::BatchIndex batch = attn::check_batch(check, state.spec, query_indptr, kv);
  const attn::Visibility hint = attn::check_visibility(check, hints.causal, hints.window_left);
  state.backend->schedule(batch, hint, stream);
  state.batch = batch;
}

void AttentionPlan::run(const AttentionTensors& tensors, const AttentionOptions& options,
                        Stream stream) {
  const Checker check{"attention.run"};
  State& state = attn::live(check, state_);
  if (!state.batch) check.fail("the plan has no schedule; call schedule before run");
  const attn::Problem problem =
      attn::check_problem(check, state.spec, tensors, options, state.batch->requests);
  if (trace::enabled()) trace::record_attention(state.spec, {&*state.batch, 1}, options, problem);
  state.backend->run(problem, options.variant, stream);
}

Status AttentionPlan::take_status(Stream stream) {
  return attn::live(Checker{"attention.take_status"}, state_).backend->take_status(stream);
}

void attention(const AttentionTensors& tensors, const AttentionOptions& options,
               const TensorView& workspace, Stream stream) {
  const Checker check{"attention"};
  const auto [spec, batch, problem] = attn::check_single(check, tensors, options);
  check.apart({{"workspace", workspace}}, {{"q", tensors.q},
                                           {"k", tensors.k},
                                           {"v", tensors.v},
                                           {"out", tensors.out},
                                           {"lse", tensors.lse}});
  if (problem.query_tokens == 0) return;
  const std::unique_ptr<attn::Backend> backend = make_backend(check, spec, workspace);
  if (trace::enabled()) trace::record_attention(spec, {&batch, 1}, options, problem);
  backend->schedule(batch, problem.visibility, stream);
  backend->run(problem, options.variant, stream);
}

}  // namespace pagewarp
