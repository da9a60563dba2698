// The public MLA API: check the arguments, then hand them to the device's back end.
#include <memory>
#include <optional>

#include "attention/plan_state.h"
#include "mla/backend.h"
#include "mla/checks.h"
#include "mla/cpu.h"
#include "mla/cuda.h"
#include "pagewarp/mla.h"
#include "trace/record_deepseek.h"

namespace pagewarp {
namespace {

bool is_cpu(Device device) { return device.kind == DeviceKind::kCpu; }

WorkspaceSize workspace_size(const MlaSpec& spec) {
  return is_cpu(spec.device) ? WorkspaceSize{} : mla::cuda_workspace_size(spec);
}

}  // namespace

struct MlaPlan::State {
  MlaSpec spec;
  std::unique_ptr<mla::Backend> backend;
  std::optional<attn::BatchIndex> batch;  ///< Of the last schedule.
};

WorkspaceSize mla_workspace_size(const MlaSpec& spec) {
  return workspace_size(mla::check_spec(Checker{"mla.workspace_size"}, spec));
}

MlaPlan::MlaPlan(const MlaSpec& spec, const TensorView& workspace)
    : state_(std::make_unique<State>()) {
  const Checker check{"mla.plan"};
  const MlaSpec& checked = state_->spec = mla::check_spec(check, spec);
  const std::size_t bytes =
      check.workspace(workspace, spec.device, workspace_size(checked).minimum);
  state_->backend = is_cpu(spec.device) ? mla::make_cpu_backend()
                                        : mla::make_cuda_backend(checked, workspace.data, bytes);
}

MlaPlan::MlaPlan(MlaPlan&&) noexcept = default;
MlaPlan& MlaPlan::operator=(MlaPlan&&) noexcept = default;
MlaPlan::~MlaPlan() = default;

void MlaPlan::schedule(const TensorView& query_indptr, const KvIndex& kv, bool causal,
                       Stream stream) {
  const Checker check{"mla.schedule"};
  State& state = attn::live(check, state_);
  const attn::BatchIndex batch = mla::check_batch(check, state.spec, query_indptr, kv);
  state.backend->schedule(batch, causal, stream);
  state.batch = batch;
}

void MlaPlan::run(const MlaTensors& tensors, const MlaOptions& options, Stream stream) {
  const Checker check{"mla.run"};
  State& state = attn::live(check, state_);
  if (!state.batch) check.fail("the plan has no schedule; call schedule before run");
  const mla::Run run = mla::check_run(check, state.spec, tensors, options);
  if (trace::enabled()) trace::record_mla(state.spec, *state.batch, tensors, run);
  state.backend->run(run, stream);
}

Status MlaPlan::take_status(Stream stream) {
  return attn::live(Checker{"mla.take_status"}, state_).backend->take_status(stream);
}

WorkspaceSize sparse_mla_workspace_size(Device device, int heads) {
  mla::check_device_and_heads(Checker{"sparse_mla.workspace_size"}, device, heads);
  return is_cpu(device) ? WorkspaceSize{} : mla::cuda_sparse_workspace_size(device.index, heads);
}

void sparse_mla(const MlaTensors& tensors, const ChosenSlots& chosen, const MlaOptions& options,
                const TensorView& workspace, Stream stream) {
  const Checker check{"sparse_mla"};
  const mla::SparseRun sparse = mla::check_sparse(check, tensors, chosen, options);
  const Device device = tensors.q.device;
  const std::size_t bytes = check.workspace(workspace, device, 0);
  check.apart({{"workspace", workspace}}, {{"q", tensors.q},
                                           {"q_rope", tensors.q_rope},
                                           {"cache.rows", tensors.cache.rows},
                                           {"cache.rope", tensors.cache.rope},
                                           {"slots", chosen.slots},
                                           {"counts", chosen.counts},
                                           {"out", tensors.out},
                                           {"lse", tensors.lse}});
  if (sparse.run.problem.query_tokens == 0) return;
  if (trace::enabled()) trace::record_sparse_mla(tensors, sparse.run);
  if (is_cpu(device)) {
    mla::run_sparse_on_cpu(sparse);
  } else {
    mla::run_sparse_on_cuda(device.index, sparse, workspace.data, bytes, stream);
  }
}

}  // namespace pagewarp
