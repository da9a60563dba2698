#include "gemm/cuda.h"

#include <cstdint>

#include "gemm/choose.h"
#include "gemm/kernels/sum_splits.h"
#include "gemm/kernels/work.h"
#include "gemm/plain.h"
#include "gemm/sources.h"
#include "runtime/cuda_device.h"
#include "runtime/kernel_for.h"

namespace pagewarp::gemm {
namespace {

/// One or more matrices whose rows run along the depth.
struct Matrices {
  const u8* data;
  int rows;
  i64 row_stride;
  int count = 1;
  i64 stride = 0;
};

TensorMap map_of(CudaDevice& device, Operand type, int depth, const Matrices& matrices,
                 int box_rows) {
  const auto size = [](i64 value) { return static_cast<std::uint64_t>(value); };
  const int bytes = operand_bytes(type);
  // TMA wants a valid stride even for an axis of one entry.
  const auto stride = [&](int entries, i64 given) {
    return size(entries == 1 ? i64{depth} * bytes : given);
  };
  return device.tensor_map(
      {.data = matrices.data,
       .element_bytes = bytes,
       .rank = 4,
       .sizes = {size(depth), size(matrices.rows), size(matrices.count), 1},
       .stride_bytes = {stride(matrices.rows, matrices.row_stride),
                        stride(matrices.count, matrices.stride), stride(1, 0)},
       .box = {static_cast<u32>(128 / bytes), static_cast<u32>(box_rows), 1, 1}});
}

HopperArgs hopper_arguments(CudaDevice& device, const Config& config, const RunArgs& run,
                            const u32* row_offsets) {
  const auto& [form, shape] = config;
  const Problem& problem = run.problem;
  const Matrices tokens{problem.activations, problem.tokens, problem.token_stride};
  const Matrices weights{problem.weights, problem.channels, problem.channel_stride, problem.experts,
                         problem.expert_stride};
  const int box_channels = form.fusion.gate == Gate::kNone ? shape.tile_channels() : 64;
  return {.token_map = form.fusion.gathers ? TensorMap{}
                                           : map_of(device, form.type, problem.depth, tokens,
                                                    run.division.tile_tokens / shape.cluster),
          .weight_map = is_plain(form.weights)
                            ? map_of(device, form.type, problem.depth, weights, box_channels)
                            : TensorMap{},
          .run = run,
          .row_offsets = row_offsets};
}

void sum_splits(CudaDevice& device, const Kernel& kernel, const Shape& shape, const RunArgs& run,
                Stream stream) {
  const SumArgs args{.run = run,
                     .shape = shape,
                     .token_threads = Divisor::of(shape.tile_channels() / kSumChannels),
                     .tile_tokens = Divisor::of(run.division.tile_tokens)};
  const int rows = run.division.split_tiles() * shape.cluster * run.division.tile_tokens;
  device.launch(kernel, ceil_div(rows * args.token_threads.value, kSumThreads), &args, stream);
}

}  // namespace

void run_on_cuda(int device_index, const Form& form, const Problem& problem, void* workspace,
                 std::size_t workspace_bytes, Stream stream, const u32* row_offsets) {
  CudaDevice& device = CudaDevice::get(device_index);
  const DeviceLimits limits = device.usable_limits();
  const Choice choice = choose(form, problem.tokens, problem.channels, problem.depth,
                               problem.experts, limits, workspace_bytes);
  const bool split = choice.splits.need_workspace();
  Kernel product = kernel_for(device, choice.config);
  if (choice.splits.in_cluster) product.cluster = choice.splits.count;
  const Kernel sum = split ? kernel_for(device, SumConfig::of(form)) : Kernel{};
  const RunArgs run{.problem = problem,
                    .division = divide(choice, problem, limits),
                    .partials = split ? static_cast<u32*>(workspace) : nullptr,
                    .sums_in_cluster = choice.splits.in_cluster};
  const int blocks = run.division.clusters * choice.config.shape.cluster;
  if (limits.hopper_kernels) {
    const HopperArgs args = hopper_arguments(device, choice.config, run, row_offsets);
    device.launch(product, blocks, &args, stream);
  } else {
    device.launch(product, blocks, &run, stream);
  }
  if (split) sum_splits(device, sum, choice.config.shape, run, stream);
}

}  // namespace pagewarp::gemm
