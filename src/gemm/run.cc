#include "gemm/run.h"

#include "gemm/cpu.h"
#include "gemm/cuda.h"
#include "gemm/fusion.h"
#include "runtime/cuda_device.h"

namespace pagewarp::gemm {
namespace {

DeviceLimits limits_of(Device device) { return CudaDevice::get(device.index).usable_limits(); }

bool has_output(const Problem& problem) { return problem.tokens > 0 && problem.channels > 0; }

}  // namespace

void run(Device device, const Form& form, const Problem& problem, void* workspace,
         std::size_t workspace_bytes, Stream stream, const u32* row_offsets) {
  if (!has_output(problem)) return;
  if (device.kind == DeviceKind::kCpu) {
    run_on_cpu(form, problem);
  } else {
    run_on_cuda(device.index, form, problem, workspace, workspace_bytes, stream, row_offsets);
  }
}

std::size_t wanted_workspace_bytes(Device device, const Form& form, const Problem& problem) {
  if (device.kind == DeviceKind::kCpu || !has_output(problem)) return 0;
  const Choice choice = choose(form, problem.tokens, problem.channels, problem.depth,
                               problem.experts, limits_of(device), kMostWorkspaceBytes);
  return partial_bytes(choice.config.shape, choice.splits, problem.tokens, problem.channels);
}

int tile_tokens(Device device, const Form& form, int tokens, int channels, int depth, int experts) {
  if (device.kind == DeviceKind::kCpu) return kCpuTileTokens;
  return choose(form, tokens, channels, depth, experts, limits_of(device), 0)
      .config.shape.tile_tokens();
}

Fusion fusion_for(Device device, const Form& form, int tokens, const Problem& weights,
                  Fusion wanted) {
  if (device.kind == DeviceKind::kCpu || wanted == Fusion{}) return {};
  const DeviceLimits limits = limits_of(device);
  const Choice choice =
      choose(form, tokens, weights.channels, weights.depth, weights.experts, limits, 0);
  return possible_fusion(choice.config, weights.channels, limits, wanted);
}

}  // namespace pagewarp::gemm
