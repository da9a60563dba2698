// A cascade: one back end of attention for each level, and a merge of the states that they leave.
#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "attention/backend.h"
#include "attention/check_options.h"
#include "attention/checks.h"
#include "attention/cpu.h"
#include "attention/cuda.h"
#include "attention/plan_state.h"
#include "attention/row_axes.h"
#include "cascade/checks.h"
#include "cascade/place.h"
#include "cascade/sources.h"
#include "cascade/workspace.h"
#include "merge/cuda.h"
#include "merge/run.h"
#include "pagewarp/cascade.h"
#include "pagewarp/merge.h"
#include "runtime/cuda_device.h"
#include "trace/record.h"

namespace pagewarp {
namespace {

bool uses_positions(const AttentionOptions& options) {
  return options.window_left || options.alibi || options.alibi_slopes.given() || options.rope;
}

std::unique_ptr<attn::Backend> make_backend(const AttentionSpec& spec,
                                            const TensorView& workspace) {
  if (spec.device.kind == DeviceKind::kCpu) return attn::make_cpu_backend(spec);
  return attn::make_cuda_backend(spec, workspace.data, workspace.shape[0]);
}

}  // namespace

struct CascadePlan::State {
  State(const CascadeSpec& checked_spec, void* base, std::size_t bytes)
      : spec(checked_spec), workspace(cascade::lay_out_workspace(spec, base, bytes)) {
    for (int level = 0; level < spec.levels; ++level) {
      backends.push_back(make_backend(cascade::level_spec(spec, level), workspace.levels[level]));
    }
    if (spec.attention.device.kind == DeviceKind::kCpu) return;
    gpu = &CudaDevice::get(spec.attention.device.index);
    const DeviceLimits limits = gpu->usable_limits();
    // The merge's kernel is loaded too, so that no run has to compile it.
    const std::vector<Kernel> kernels = gpu->load(std::array{
        cascade::place_source(limits), merge::kernel_source(cascade::merge_config(spec), limits)});
    place_kernel = kernels.front();
  }

  [[nodiscard]] int last() const { return spec.levels - 1; }

  /// Entries from one level to the next, in an array that has one for each token.
  [[nodiscard]] i64 level_stride() const { return spec.attention.max_query_tokens; }

  /// Where a level leaves its state. Like `positions_of`, it has the rows of `q`, which may be
  /// more than there is memory for: attention never goes past `max_query_tokens`.
  [[nodiscard]] AttentionState state_of(int level, std::int64_t tokens) const {
    const AttentionSpec& attention = spec.attention;
    const i64 first_row = level * level_stride() * attention.query_heads;
    return {.out = TensorView::contiguous(workspace.outs + (first_row * attention.value_dim),
                                          DType::kFloat32, attention.device,
                                          {tokens, attention.query_heads, attention.value_dim}),
            .lse = TensorView::contiguous(workspace.lses + first_row, DType::kFloat32,
                                          attention.device, {tokens, attention.query_heads})};
  }

  [[nodiscard]] TensorView positions_of(int level, std::int64_t tokens) const {
    return TensorView::contiguous(workspace.positions + (level * level_stride()), DType::kInt32,
                                  spec.attention.device, {tokens});
  }

  void place(const cascade::Placement& placement, Stream stream) const {
    if (gpu == nullptr) {
      cascade::place_on_cpu(placement);
    } else {
      gpu->launch(place_kernel, ceil_div(placement.tokens, cascade::kPlaceThreads), &placement,
                  stream);
    }
  }

  [[nodiscard]] attn::Problem problem_of(const Checker& check, int level, AttentionTensors tensors,
                                         AttentionOptions options) const {
    const std::int64_t tokens = tensors.q.shape[0];
    const AttentionState state = state_of(level, tokens);
    tensors.out = state.out;
    tensors.lse = state.lse;
    options.out_scale = {};
    if (level != last()) {
      options.causal = false;  // Every query comes after all of this level's keys.
      options.sinks = {};
      options.tree_mask = {};
      if (uses_positions(options)) options.positions.queries = positions_of(level, tokens);
    }
    return attn::check_problem(check, cascade::level_spec(spec, level), tensors, options,
                               batches[level].requests);
  }

  /// The wide kernels go first. The narrow ones need not wait for them, so they fill the SMs that
  /// are left idle; the last level's, which has the requests' own keys, is the likeliest to have
  /// work.
  void run_levels(const Checker& check, const AttentionTensors& tensors,
                  const AttentionOptions& options, Stream stream) const {
    std::array<attn::Problem, cascade::kMaxLevels> problems;
    for (int level = 0; level <= last(); ++level)
      problems[level] = problem_of(check, level, tensors, options);
    bool launched = false;
    for (int level = 0; level <= last(); ++level)
      launched |= backends[level]->start(problems[level], stream);
    for (int level = last(); level >= 0; --level) {
      problems[level].follows_level = launched || level < last();
      backends[level]->finish(problems[level], stream);
    }
  }

  /// `whole` is the run as one pass would see it.
  void merge_levels(const attn::Problem& whole, Stream stream) const {
    const AttentionSpec& attention = spec.attention;
    merge::Problem problem{
        .merged = {whole.out, whole.lse},
        .out_scale = whole.out_scale,
        .coverage = {.group_ends = workspace.group_ends,
                     .level_stride = level_stride(),
                     .query_tokens = whole.query_tokens,
                     .tags = workspace.tags,
                     .plan_tag = plan_tag},
        .rows = std::min(whole.query_tokens, attention.max_query_tokens) * attention.query_heads,
        .heads = Divisor::of(attention.query_heads),
        .lse_base2 = whole.lse_base2};
    for (int level = 0; level < spec.levels; ++level) {
      const AttentionState state = state_of(level, level_stride());
      problem.states[level] = {attn::head_rows(state.out), attn::head_rows(state.lse)};
    }
    merge::run(attention.device, cascade::merge_config(spec), problem, stream);
  }

  /// Whether a merge has found no schedule since the last call.
  [[nodiscard]] bool take_refusal(Stream stream) const {
    u32* refused = &workspace.tags->refused;
    if (gpu == nullptr) return std::exchange(*refused, 0) == plan_tag;
    u32 tag = 0;
    gpu->read(&tag, refused, sizeof tag, stream);
    if (tag == plan_tag) gpu->zero(refused, sizeof tag, stream);
    return tag == plan_tag;
  }

  CascadeSpec spec;
  cascade::Workspace workspace;
  u32 plan_tag = attn::new_plan_tag();
  std::vector<std::unique_ptr<attn::Backend>> backends;
  CudaDevice* gpu = nullptr;
  Kernel place_kernel;
  std::vector<attn::BatchIndex> batches;  ///< Of the last schedule.
};

WorkspaceSize cascade_workspace_size(const CascadeSpec& spec) {
  return cascade::workspace_size(cascade::check_spec(Checker{"cascade.workspace_size"}, spec));
}

CascadePlan::CascadePlan(const CascadeSpec& spec, const TensorView& workspace) {
  const Checker check{"cascade.plan"};
  const CascadeSpec checked = cascade::check_spec(check, spec);
  const std::size_t bytes = check.workspace(workspace, checked.attention.device,
                                            cascade::workspace_size(checked).minimum);
  state_ = std::make_unique<State>(checked, workspace.data, bytes);
}

CascadePlan::CascadePlan(CascadePlan&&) noexcept = default;
CascadePlan& CascadePlan::operator=(CascadePlan&&) noexcept = default;
CascadePlan::~CascadePlan() = default;

void CascadePlan::schedule(std::span<const CascadeLevel> levels, const ScheduleHints& hints,
                           Stream stream) {
  const Checker check{"cascade.schedule"};
  State& state = attn::live(check, state_);
  if (std::ssize(levels) != state.spec.levels) {
    check.fail("levels has length " + std::to_string(levels.size()) + "; it must have the plan's " +
               std::to_string(state.spec.levels));
  }
  // All is checked before anything is enqueued, so that a refusal leaves the last schedule whole.
  const attn::Visibility hint = attn::check_visibility(check, hints.causal, hints.window_left);
  cascade::Placement placement{.level_count = state.spec.levels,
                               .tokens = state.spec.attention.max_query_tokens,
                               .positions = state.workspace.positions,
                               .group_ends = state.workspace.group_ends,
                               .tags = state.workspace.tags,
                               .plan_tag = state.plan_tag};
  for (int level = 0; level <= state.last(); ++level) {
    placement.levels[level] = cascade::check_level(state.spec, level, levels[level]);
  }

  state.place(placement, stream);
  for (int level = 0; level <= state.last(); ++level) {
    const attn::Visibility own{hint.causal && level == state.last(), hint.window_left};
    state.backends[level]->schedule(placement.levels[level], own, stream);
  }
  state.batches.assign(std::begin(placement.levels),
                       std::begin(placement.levels) + state.spec.levels);
}

void CascadePlan::run(const AttentionTensors& tensors, const AttentionOptions& options,
                      Stream stream) {
  const Checker check{"cascade.run"};
  State& state = attn::live(check, state_);
  if (state.batches.empty()) check.fail("the plan has no schedule; call schedule before run");
  cascade::refuse_unsplittable(check, options);
  const attn::Problem whole = attn::check_problem(check, state.spec.attention, tensors, options,
                                                  state.batches.back().requests);
  if (trace::enabled())
    trace::record_attention(state.spec.attention, state.batches, options, whole);
  state.run_levels(check, tensors, options, stream);
  state.merge_levels(whole, stream);
}

Status CascadePlan::take_status(Stream stream) {
  State& state = attn::live(Checker{"cascade.take_status"}, state_);
  Status status = state.take_refusal(stream) ? kStatusNotScheduled : kStatusOk;
  for (const auto& backend : state.backends) status |= backend->take_status(stream);
  return status;
}

}  // namespace pagewarp
