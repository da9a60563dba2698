#include "attention/cuda.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <numbers>
#include <numeric>
#include <random>

#include "attention/choose.h"
#include "attention/kernels/work.h"
#include "attention/sources.h"
#include "attention/workspace.h"
#include "runtime/cuda_device.h"

namespace pagewarp::attn {
namespace {

DeviceLimits limits_of(const AttentionSpec& spec) {
  return apply_kernel_set(CudaDevice::get(spec.device.index).limits());
}

/// The schedule first, then the wide kernel if there is one, then the narrow one if there is one.
std::vector<KernelSource> sources_of(const Choice& choice, const DeviceLimits& limits) {
  std::vector<KernelSource> sources{schedule_source(limits)};
  if (choice.wide) sources.push_back(kernel_source(choice.wide->config, limits));
  if (choice.narrow) sources.push_back(kernel_source(choice.narrow->config, limits));
  return sources;
}

/// Tells a plan's schedule from another plan's, and from what the workspace held before.
u32 new_plan_tag() {
  // The top bits keep it away from zeros, small integers and the usual fill patterns.
  static std::atomic<u32> next{std::random_device{}()};
  return 0x60000000U | (next++ & 0x0FFFFFFFU);
}

/// TMA cannot repeat a row, as a stride of 0 on a longer axis would.
bool suits_tma(const KvRows& rows, const Problem& problem) {
  const auto suits = [](i64 stride, int size) {
    return size == 1 || (size > 1 && stride > 0 && stride < i64{1} << 40);
  };
  return suits(rows.slot_stride, problem.page_slots) && suits(rows.head_stride, problem.kv_heads) &&
         suits(rows.page_stride, problem.cache_pages);
}

TensorMapShape map_shape(const KvRows& rows, const Problem& problem, Element type, int dim,
                         int box_keys) {
  const auto size = [](int count) { return static_cast<std::uint64_t>(count); };
  const auto stride = [](i64 bytes) {
    return static_cast<std::uint64_t>(std::max<i64>(bytes, 16));
  };
  return {.data = rows.data,
          .element_bytes = element_bytes(type),
          .rank = 4,
          .sizes = {size(dim), size(problem.page_slots), size(problem.kv_heads),
                    size(problem.cache_pages)},
          .stride_bytes = {stride(rows.slot_stride), stride(rows.head_stride),
                           stride(rows.page_stride)},
          .box = {static_cast<u32>(128 / element_bytes(type)), static_cast<u32>(box_keys), 1, 1}};
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const AttentionSpec& spec, void* workspace, std::size_t workspace_bytes)
      : device_(CudaDevice::get(spec.device.index)), page_size_(spec.page_size) {
    const DeviceLimits limits = limits_of(spec);
    choice_ = choose_kernels(spec, limits);
    schedule_ = lay_out_workspace(spec, choice_, workspace, workspace_bytes);
    schedule_.plan_tag = new_plan_tag();
    kernels_ = device_.load(sources_of(choice_, limits));
    run_.header = schedule_.header;
    run_.plan_tag = schedule_.plan_tag;
    run_.page_size = Divisor::of(std::max(page_size_, 1));
  }

  void schedule(const BatchIndex& batch, Visibility hint, Stream stream) override {
    schedule_.batch = batch;
    schedule_.hint = hint;
    device_.launch(kernels_.front(), static_cast<int>(kernels_.size()) - 1, &schedule_, stream);
  }

  void run(const Problem& problem, Stream stream) override {
    RunArgs args = run_;
    args.problem = problem;
    args.scale_log2 = problem.scale * std::numbers::log2e_v<float>;
    if (choice_.wide) run_wide(*choice_.wide, args, stream);
    if (choice_.narrow) {
      args.lists = schedule_.narrow.lists;
      args.follows_wide = choice_.wide.has_value();
      device_.launch(kernels_.back(), choice_.narrow->blocks, &args, stream);
    }
  }

  Status take_status(Stream stream) override {
    PlanStatus status{};
    device_.read(&status, &schedule_.header->status, sizeof status, stream);
    if (status.plan_tag != schedule_.plan_tag || status.faults == 0) return kStatusOk;
    device_.zero(&schedule_.header->status.faults, sizeof status.faults, stream);
    return status.faults;
  }

 private:
  void run_wide(const KernelChoice& wide, RunArgs run, Stream stream) {
    run.lists = schedule_.wide.lists;
    const KernelConfig& config = wide.config;
    if (config.kind == KernelKind::kWidePortable) {
      device_.launch(kernels_[1], wide.blocks, &run, stream);
      return;
    }
    HopperArgs args{};
    args.run = run;
    const Problem& problem = run.problem;
    // A box never crosses a page or a tile, and covers whole swizzle patterns of 8 rows.
    const int box_keys = std::gcd(page_size_, config.tile_keys);
    if (box_keys >= wide.least_box_keys && box_keys % 8 == 0 && suits_tma(problem.k, problem) &&
        suits_tma(problem.v, problem)) {
      args.box_keys = box_keys;
      args.k_map =
          device_.tensor_map(map_shape(problem.k, problem, config.type, config.head_dim, box_keys));
      args.v_map = device_.tensor_map(
          map_shape(problem.v, problem, config.type, config.value_dim, box_keys));
    }
    device_.launch(kernels_[1], wide.blocks, &args, stream);
  }

  CudaDevice& device_;
  int page_size_;
  Choice choice_;
  std::vector<Kernel> kernels_;  ///< In the order of `sources_of`.
  ScheduleArgs schedule_{};
  RunArgs run_{};
};

}  // namespace

WorkspaceSize cuda_workspace_size(const AttentionSpec& spec) {
  return workspace_size(spec, choose_kernels(spec, limits_of(spec)));
}

std::unique_ptr<Backend> make_cuda_backend(const AttentionSpec& spec, void* workspace,
                                           std::size_t workspace_bytes) {
  return std::make_unique<CudaBackend>(spec, workspace, workspace_bytes);
}

std::vector<KernelSource> kernel_sources(const AttentionSpec& spec, const DeviceLimits& limits) {
  return sources_of(choose_kernels(spec, limits), limits);
}

}  // namespace pagewarp::attn
