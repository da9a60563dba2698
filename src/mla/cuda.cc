#include "mla/cuda.h"

#include "attention/plan_state.h"
#include "mla/choose.h"
#include "mla/hopper_args.h"
#include "mla/kernels/schedule_args.h"
#include "mla/sources.h"
#include "mla/workspace.h"
#include "runtime/cuda_device.h"
#include "runtime/kernel_for.h"

namespace pagewarp::mla {
namespace {

/// All but the problem and its division. Gives up splitting if the workspace is too small for it.
MergeArgs arguments_for(Choice& choice, Arena arena, std::size_t workspace_bytes) {
  if (workspace_bytes - arena.used() < partial_bytes(choice)) choice.may_split = false;
  return {.run = {.partials = lay_out_partials(choice, arena),
                  .teams = choice.teams,
                  .team_size = Divisor::of(choice.team_size)}};
}

/// Only the first `merged_teams` may leave partial results.
void launch(CudaDevice& device, const Choice& choice, const Run& run, const MergeArgs& args,
            int merged_teams, Stream stream) {
  const KernelKey key = KernelKey::attend(choice, run.type, run.format);
  Kernel attend = kernel_for(device, key);
  // It is fetched even if this call splits nothing, so that no later size has to compile it.
  const Kernel merge =
      choice.may_split ? kernel_for(device, KernelKey::merge(choice, run.type)) : Kernel{};
  const int blocks = args.run.teams * choice.team_size;
  if (choice.limits.hopper_kernels) {
    const HopperArgs hopper = hopper_arguments(device, key.config, args.run);
    // A cluster keeps two blocks that read the same keys near each other. On an H100 that speeds
    // up TMA's loads, but not gathered ones.
    if (hopper.has_maps && choice.team_size % 2 == 0) attend.cluster = 2;
    device.launch(attend, blocks, &hopper, stream);
  } else {
    device.launch(attend, blocks, &args.run, stream);
  }
  device.launch(merge, merged_teams * choice.team_size * kMergeBlocksPerTile, &args, stream);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const MlaSpec& spec, void* workspace, std::size_t workspace_bytes)
      : device_(CudaDevice::get(spec.device.index)),
        choice_(choose_dense(spec, device_.usable_limits())),
        schedule_kernel_(kernel_for(device_, KernelKey::schedule(choice_))) {
    Arena arena(workspace);
    const ScheduleLists lists = lay_out_lists(spec, choice_, arena);
    const u32 tag = attn::new_plan_tag();
    args_ = arguments_for(choice_, arena, workspace_bytes);
    args_.run.listed = {lists.header, tag, lists.boundaries, lists.groups};
    args_.run.faults = &lists.header->status.faults;
    args_.splits = lists.splits;
    schedule_ = {.lists = lists,
                 .plan_tag = tag,
                 .may_split = choice_.may_split,
                 .split_cost = choice_.split_cost,
                 .teams = choice_.teams,
                 .streaming_teams = streaming_teams(choice_.limits),
                 .heads = Divisor::of(spec.heads),
                 .group_rows = Divisor::of(choice_.group_rows())};
  }

  void schedule(const attn::BatchIndex& batch, bool causal, Stream stream) override {
    schedule_.batch = batch;
    schedule_.causal = causal;
    device_.launch(schedule_kernel_, 1, &schedule_, stream);
  }

  void run(const Run& run, Stream stream) override {
    args_.run.problem = run.problem;
    launch(device_, choice_, run, args_, choice_.may_split ? choice_.teams : 0, stream);
  }

  Status take_status(Stream stream) override {
    return attn::take_faults(device_, schedule_.lists.header, schedule_.plan_tag, stream);
  }

 private:
  CudaDevice& device_;
  Choice choice_;
  Kernel schedule_kernel_;
  ScheduleArgs schedule_{};
  MergeArgs args_{};
};

}  // namespace

WorkspaceSize cuda_workspace_size(const MlaSpec& spec) {
  const Choice choice = choose_dense(spec, CudaDevice::get(spec.device.index).usable_limits());
  Arena arena;
  lay_out_lists(spec, choice, arena);
  return {.minimum = arena.used(), .preferred = arena.used() + partial_bytes(choice)};
}

WorkspaceSize cuda_sparse_workspace_size(int device_index, int heads) {
  const Choice choice = choose_sparse(heads, CudaDevice::get(device_index).usable_limits());
  return {.minimum = 0, .preferred = partial_bytes(choice)};
}

std::unique_ptr<Backend> make_cuda_backend(const MlaSpec& spec, void* workspace,
                                           std::size_t workspace_bytes) {
  return std::make_unique<CudaBackend>(spec, workspace, workspace_bytes);
}

void run_sparse_on_cuda(int device_index, const SparseRun& sparse, void* workspace,
                        std::size_t workspace_bytes, Stream stream) {
  const Problem& problem = sparse.run.problem;
  CudaDevice& device = CudaDevice::get(device_index);
  Choice choice = choose_sparse(problem.heads.value, device.usable_limits());
  MergeArgs args = arguments_for(choice, Arena(workspace), workspace_bytes);
  const Uniform uniform = divide_uniformly(choice, problem);
  args.run.problem = problem;
  args.run.uniform = uniform;
  args.run.faults = sparse.status;
  if (uniform.dealt_groups == 0) args.run.teams = sharing_teams(uniform);
  launch(device, choice, sparse.run, args, splits_groups(uniform) ? sharing_teams(uniform) : 0,
         stream);
}

}  // namespace pagewarp::mla
