#include "mla/cuda.h"

#include <atomic>
#include <random>

#include "mla/choose.h"
#include "mla/hopper_args.h"
#include "mla/kernels/schedule_args.h"
#include "mla/sources.h"
#include "mla/workspace.h"
#include "runtime/cuda_device.h"
#include "runtime/kernel_for.h"

namespace pagewarp::mla {
namespace {

DeviceLimits limits_of(int device_index) {
  return apply_kernel_set(CudaDevice::get(device_index).limits());
}

/// Tells a plan's schedule from another plan's, and from what the workspace held before.
u32 new_plan_tag() {
  // The top bits keep it away from attention's tags, small integers and the usual fill patterns.
  static std::atomic<u32> next{std::random_device{}()};
  return 0x90000000U | (next++ & 0x0FFFFFFFU);
}

/// All but the problem and its division. Gives up splitting if the memory is too small for it.
MergeArgs arguments_for(Choice& choice, void* memory, std::size_t bytes) {
  if (bytes < partial_bytes(choice)) choice.may_split = false;
  return {.run = {.partials = lay_out_partials(choice, memory),
                  .teams = choice.teams,
                  .team_size = Divisor::of(choice.team_size)}};
}

void launch(CudaDevice& device, const Choice& choice, const Run& run, const MergeArgs& args,
            bool merges, Stream stream) {
  const KernelKey key = KernelKey::attend(choice, run.type, run.format);
  const Kernel attend = kernel_for(device, key);
  // It is fetched even if this call splits nothing, so that no later size has to compile it.
  const Kernel merge =
      choice.may_split ? kernel_for(device, KernelKey::merge(choice, run.type)) : Kernel{};
  const int blocks = args.run.teams * choice.team_size;
  if (choice.limits.hopper_kernels) {
    const HopperArgs hopper = hopper_arguments(device, key.config, args.run);
    device.launch(attend, blocks, &hopper, stream);
  } else {
    device.launch(attend, blocks, &args.run, stream);
  }
  if (merges) {
    const int inner_boundaries = args.run.teams - 1;
    device.launch(merge, inner_boundaries * choice.team_size * kMergeBlocksPerTile, &args, stream);
  }
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const MlaSpec& spec, void* workspace, std::size_t workspace_bytes)
      : device_(CudaDevice::get(spec.device.index)),
        choice_(choose_dense(spec, limits_of(spec.device.index))),
        schedule_kernel_(kernel_for(device_, KernelKey::schedule(choice_))) {
    const ScheduleLists lists = lay_out_lists(spec, choice_, workspace);
    const std::size_t used = list_bytes(spec, choice_);
    const u32 tag = new_plan_tag();
    args_ = arguments_for(choice_, static_cast<u8*>(workspace) + used, workspace_bytes - used);
    args_.run.listed = {lists.header, tag, lists.boundaries, lists.groups};
    args_.run.faults = &lists.header->status.faults;
    args_.splits = lists.splits;
    schedule_ = {.lists = lists,
                 .plan_tag = tag,
                 .may_split = choice_.may_split,
                 .split_cost = choice_.split_cost,
                 .teams = choice_.teams,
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
    launch(device_, choice_, run, args_, choice_.may_split, stream);
  }

  Status take_status(Stream stream) override {
    attn::PlanStatus* on_device = &schedule_.lists.header->status;
    attn::PlanStatus status{};
    device_.read(&status, on_device, sizeof status, stream);
    if (status.plan_tag != schedule_.plan_tag || status.faults == 0) return kStatusOk;
    device_.zero(&on_device->faults, sizeof status.faults, stream);
    return status.faults;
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
  const Choice choice = choose_dense(spec, limits_of(spec.device.index));
  const std::size_t lists = list_bytes(spec, choice);
  return {.minimum = lists, .preferred = lists + partial_bytes(choice)};
}

WorkspaceSize cuda_sparse_workspace_size(int device_index, int heads) {
  return {.minimum = 0, .preferred = partial_bytes(choose_sparse(heads, limits_of(device_index)))};
}

std::unique_ptr<Backend> make_cuda_backend(const MlaSpec& spec, void* workspace,
                                           std::size_t workspace_bytes) {
  return std::make_unique<CudaBackend>(spec, workspace, workspace_bytes);
}

void run_sparse_on_cuda(int device_index, const SparseRun& sparse, void* workspace,
                        std::size_t workspace_bytes, Stream stream) {
  const Problem& problem = sparse.run.problem;
  Choice choice = choose_sparse(problem.heads.value, limits_of(device_index));
  MergeArgs args = arguments_for(choice, workspace, workspace_bytes);
  const Uniform uniform = divide_uniformly(choice, problem);
  args.run.problem = problem;
  args.run.uniform = uniform;
  args.run.faults = sparse.status;
  args.run.teams = ceil_div(uniform.steps, uniform.team_steps);
  launch(CudaDevice::get(device_index), choice, sparse.run, args, splits_groups(uniform), stream);
}

}  // namespace pagewarp::mla
