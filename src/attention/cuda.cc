#include "attention/cuda.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <numeric>
#include <optional>
#include <utility>

#include "attention/choose.h"
#include "attention/kernels/work.h"
#include "attention/plan_state.h"
#include "attention/sources.h"
#include "attention/workspace.h"
#include "runtime/cuda_device.h"

namespace pagewarp::attn {
namespace {

/// The wide kernel if there is one, then the narrow one if there is one.
std::vector<KernelSource> sources_of(const Choice& choice, const AttentionVariant* variant,
                                     const DeviceLimits& limits) {
  std::vector<KernelSource> sources;
  if (choice.wide) sources.push_back(kernel_source(choice.wide->config, variant, limits));
  if (choice.narrow) sources.push_back(kernel_source(choice.narrow->config, variant, limits));
  return sources;
}

/// How many blocks of the schedule write each kernel's list. One SM is slow to write a long one.
int list_parts(const AttentionSpec& spec, const DeviceLimits& limits) {
  constexpr int kMostParts = 16;
  constexpr int kItemsOfPart = 16;
  constexpr int kRowsOfItem = 128;
  const i64 items = (i64{spec.max_requests} * spec.kv_heads) +
                    (i64{spec.max_query_tokens} * spec.query_heads / kRowsOfItem);
  const i64 parts = std::min<i64>({items / kItemsOfPart, limits.sms / 2, kMostParts});
  return static_cast<int>(std::bit_floor(static_cast<u64>(std::max<i64>(parts, 1))));
}

/// TMA needs rows aligned to 16 bytes, and cannot repeat one as a stride of 0 on a longer axis
/// would.
bool suits_tma(const KvRows& rows, const Problem& problem) {
  const auto suits = [](i64 stride, int size) {
    return size == 1 || (size > 1 && stride > 0 && stride % 16 == 0 && stride < i64{1} << 40);
  };
  return reinterpret_cast<std::uintptr_t>(rows.data) % 16 == 0 &&
         suits(rows.slot_stride, problem.page_slots) && suits(rows.head_stride, problem.kv_heads) &&
         suits(rows.page_stride, problem.cache_pages);
}

TensorMapShape map_shape(const KvRows& rows, const Problem& problem, const Route& route,
                         int box_keys) {
  const auto size = [](int count) { return static_cast<std::uint64_t>(count); };
  const auto stride = [](i64 bytes) {
    return static_cast<std::uint64_t>(std::max<i64>(bytes, 16));
  };
  return {.data = rows.data,
          .element_bytes = element_bytes(route.stored),
          .rank = 4,
          .sizes = {size(route.dim), size(problem.page_slots), size(problem.kv_heads),
                    size(problem.cache_pages)},
          .stride_bytes = {stride(rows.slot_stride), stride(rows.head_stride),
                           stride(rows.page_stride)},
          .box = {static_cast<u32>(128 / element_bytes(route.stored)), static_cast<u32>(box_keys),
                  1, 1}};
}

/// Folds the scales that are plain numbers, which spares each row the look at the others.
void fold_scales(RunArgs& args) {
  const Problem& problem = args.problem;
  const bool per_key = (problem.features & kKeyScales) != 0;
  const bool per_value = (problem.features & kValueScales) != 0;
  const auto in_tensor = [](const RowScales& scales) { return scales.entries.data != nullptr; };
  args.has_row_tensors = problem.sinks != nullptr || in_tensor(problem.q_scale) ||
                         in_tensor(problem.out_scale) || (in_tensor(problem.k_scale) && !per_key) ||
                         (in_tensor(problem.v_scale) && !per_value);
  args.dot_scale = std::max(
      problem.scale * problem.q_scale.value * (per_key ? 1 : problem.k_scale.value), kLeastScale);
  args.value_scale = per_value ? 1 : problem.v_scale.value;
  args.out_factor = 1 / problem.out_scale.value;
}

/// The kernels for runs with one set of features.
struct Program {
  u32 features = 0;
  std::optional<AttentionVariant> variant;
  Choice choice;
  std::vector<Kernel> kernels;  ///< In the order of `sources_of`.
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(const AttentionSpec& spec, void* workspace, std::size_t workspace_bytes)
      : spec_(spec),
        device_(CudaDevice::get(spec.device.index)),
        limits_(device_.usable_limits()),
        schedule_(lay_out_workspace(spec, choose_kernels(spec, limits_, 0, tuning_), workspace,
                                    workspace_bytes)),
        schedule_kernel_(device_.load(std::array{schedule_source(limits_)}).front()) {
    schedule_.plan_tag = new_plan_tag();
    args_.run.header = schedule_.header;
    args_.run.plan_tag = schedule_.plan_tag;
    args_.run.page_size = Divisor::of(spec.page_size > 0 ? spec.page_size : kMaxKvLen);
  }

  void schedule(const BatchIndex& batch, Visibility hint, Stream stream) override {
    schedule_.batch = batch;
    schedule_.hint = hint;
    const int kernels = schedule_.wide.blocks > 0 && schedule_.narrow.blocks > 0 ? 2 : 1;
    device_.launch(schedule_kernel_, kernels * list_parts(spec_, limits_), &schedule_, stream);
  }

  void run(const Problem& problem, const AttentionVariant* variant, Stream stream) override {
    const Program& program = program_for(problem.features, variant);
    set_problem(problem);
    launch_wide(program, stream);
    launch_narrow(program, stream);
  }

  bool start(const Problem& problem, Stream stream) override {
    const Program& program = program_for(problem.features, nullptr);
    set_problem(problem);
    launch_wide(program, stream);
    return program.choice.wide.has_value();
  }

  void finish(const Problem& problem, Stream stream) override {
    set_problem(problem);
    launch_narrow(program_for(problem.features, nullptr), stream);
  }

  Status take_status(Stream stream) override {
    return take_faults(device_, schedule_.header, schedule_.plan_tag, stream);
  }

 private:
  void set_problem(const Problem& problem) {
    args_.run.problem = problem;
    fold_scales(args_.run);
  }

  void launch_wide(const Program& program, Stream stream) {
    const auto& wide = program.choice.wide;
    if (!wide) return;
    RunArgs& args = args_.run;
    args.follows_wide = false;
    args.lists = schedule_.wide.lists;
    const bool hopper = wide->config.kind == KernelKind::kWideHopper;
    if (hopper) describe_boxes(*wide);
    device_.launch(program.kernels.front(), wide->blocks,
                   hopper ? static_cast<void*>(&args_) : &args, stream);
  }

  void launch_narrow(const Program& program, Stream stream) {
    const auto& narrow = program.choice.narrow;
    if (!narrow) return;
    RunArgs& args = args_.run;
    args.follows_wide = program.choice.wide.has_value();
    args.lists = schedule_.narrow.lists;
    device_.launch(program.kernels.back(), narrow->blocks, &args, stream);
  }

  const Program& program_for(u32 features, const AttentionVariant* variant) {
    for (const Program& program : programs_) {
      if (program.features == features && (variant == nullptr || program.variant == *variant))
        return program;
    }
    Program program;
    program.features = features;
    if (variant != nullptr) program.variant = *variant;
    program.choice = choose_kernels(spec_, limits_, features, tuning_);
    program.kernels = device_.load(sources_of(program.choice, variant, limits_));
    return programs_.emplace_back(std::move(program));
  }

  /// Makes tensor maps for whichever of K and V TMA can load, if the cache allows.
  void describe_boxes(const KernelChoice& wide) {
    const Problem& problem = args_.run.problem;
    // A box never crosses a page or a tile, and covers whole swizzle patterns of 8 rows.
    const int box_keys = std::gcd(spec_.page_size, wide.config.box_span());
    const bool usable = box_keys >= wide.least_box_keys && box_keys % 8 == 0 &&
                        suits_tma(problem.k, problem) && suits_tma(problem.v, problem);
    args_.box_keys = usable ? box_keys : 0;
    const auto describe = [&](TensorMap& map, const KvRows& rows, const Route& route) {
      if (usable && route.boxes())
        map = device_.tensor_map(map_shape(rows, problem, route, box_keys));
    };
    describe(args_.k_map, problem.k, wide.config.keys());
    describe(args_.v_map, problem.v, wide.config.values());
  }

  HopperArgs args_{};  ///< Every kernel takes this, or its `run`.
  AttentionSpec spec_;
  CudaDevice& device_;
  DeviceLimits limits_;
  Tuning tuning_;
  ScheduleArgs schedule_;
  Kernel schedule_kernel_;
  std::vector<Program> programs_;
};

}  // namespace

WorkspaceSize cuda_workspace_size(const AttentionSpec& spec) {
  const DeviceLimits limits = CudaDevice::get(spec.device.index).usable_limits();
  return workspace_size(spec, choose_kernels(spec, limits));
}

std::unique_ptr<Backend> make_cuda_backend(const AttentionSpec& spec, void* workspace,
                                           std::size_t workspace_bytes) {
  return std::make_unique<CudaBackend>(spec, workspace, workspace_bytes);
}

std::vector<KernelSource> kernel_sources(const AttentionSpec& spec, const DeviceLimits& limits,
                                         u32 features, const AttentionVariant* variant) {
  std::vector<KernelSource> sources =
      sources_of(choose_kernels(spec, limits, features), variant, limits);
  sources.insert(sources.begin(), schedule_source(limits));
  return sources;
}

}  // namespace pagewarp::attn
