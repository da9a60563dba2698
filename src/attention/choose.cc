#include "attention/choose.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "attention/kernels/config.h"
#include "runtime/tuning.h"

namespace pagewarp::attn {
namespace {

KernelConfig base_config(KernelKind kind, const AttentionSpec& spec) {
  KernelConfig config{};
  config.kind = kind;
  config.type = spec.dtype == DType::kFloat16 ? Element::kF16 : Element::kBF16;
  config.head_dim = spec.head_dim;
  config.value_dim = spec.head_dim;
  config.fragments = 1;
  config.key_stages = config.value_stages = config.query_stages = 1;
  config.blocks_per_sm = 1;
  return config;
}

bool fits(const KernelConfig& config, const DeviceLimits& limits) {
  constexpr int kReservedBytes = 1024;
  return config.shared_bytes() <= limits.shared_bytes_per_block &&
         (config.shared_bytes() + kReservedBytes) * config.blocks_per_sm <=
             limits.shared_bytes_per_sm;
}

KernelChoice choose_wide_hopper(const AttentionSpec& spec, const DeviceLimits& limits) {
  KernelConfig config = base_config(KernelKind::kWideHopper, spec);
  config.math_warps = 8;
  config.key_stages = config.value_stages = 2;
  // Queries in registers spare shared memory a quarter of its traffic, and free their buffer.
  config.query_in_registers = config.head_dim <= 128;
  config.query_stages = config.query_in_registers ? 1 : 2;
  // Scores, weights and sums must fit in the registers together.
  config.tile_keys = config.value_dim <= 128 ? 128 : config.value_dim <= 192 ? 96 : 64;
  if (!fits(config, limits)) config.query_stages = 1;
  return {.config = config,
          .least_box_keys = 8,
          .cost = {.item = 6, .split = 16, .merge = 4, .least_piece = 2, .step_time = 100}};
}

KernelChoice choose_wide_portable(const AttentionSpec& spec, const DeviceLimits& limits) {
  KernelConfig config = base_config(KernelKind::kWidePortable, spec);
  config.math_warps = 4;
  config.fragments = config.value_dim <= 128 ? 2 : 1;
  config.tile_keys = 64;
  config.blocks_per_sm = 2;
  if (!fits(config, limits)) config.tile_keys = 32;
  if (!fits(config, limits)) config.blocks_per_sm = 1;
  return {.config = config,
          .cost = {.item = 8, .split = 16, .merge = 4, .least_piece = 2, .step_time = 100}};
}

KernelChoice choose_narrow(const AttentionSpec& spec, const DeviceLimits& limits) {
  KernelConfig config = base_config(KernelKind::kNarrow, spec);
  config.math_warps = 8;
  config.tile_keys = config.head_dim <= 64 ? 32 : 16;
  config.key_stages = config.value_stages = 2;
  while (!fits(config, limits)) config.math_warps /= 2;
  const int rows = std::min(spec.query_heads / spec.kv_heads * spec.max_query_len, kNarrowRows);
  return {.config = config,
          .max_head_shift = 3,
          .cost = {.item = 8,
                   .split = 16,
                   .merge = ceil_div(rows, 8),
                   .least_piece = 1,
                   .spare_percent = 15,
                   .step_time = 50}};
}

/// Applies the overrides for this kernel, then fills in what follows from its config.
KernelChoice complete(KernelChoice choice, std::string_view name, const AttentionSpec& spec,
                      const DeviceLimits& limits, Tuning& tuning) {
  const auto tune = [&](std::string_view field, auto& value) {
    if (const auto given = tuning.take(name, field)) {
      value = static_cast<std::remove_reference_t<decltype(value)>>(*given);
    }
  };
  for_each_field(choice.config, tune);
  tune("max_head_shift", choice.max_head_shift);
  tune("least_box_keys", choice.least_box_keys);
  tune("item_cost", choice.cost.item);
  tune("split_cost", choice.cost.split);
  tune("merge_cost", choice.cost.merge);
  tune("least_piece", choice.cost.least_piece);
  tune("spare_percent", choice.cost.spare_percent);
  tune("step_time", choice.cost.step_time);

  choice.blocks = std::min(limits.sms * choice.config.blocks_per_sm, kMaxBlocks);
  choice.max_head_shift =
      std::min({choice.max_head_shift, std::countr_zero(static_cast<unsigned>(spec.kv_heads)),
                std::countr_zero(static_cast<unsigned>(choice.config.math_warps))});
  return choice;
}

}  // namespace

Choice choose_kernels(const AttentionSpec& spec, const DeviceLimits& limits) {
  Tuning tuning;
  const KernelChoice wide = complete(
      limits.hopper_kernels ? choose_wide_hopper(spec, limits) : choose_wide_portable(spec, limits),
      "wide", spec, limits, tuning);
  const KernelChoice narrow = complete(choose_narrow(spec, limits), "narrow", spec, limits, tuning);
  tuning.refuse_unused();

  const int group = spec.query_heads / spec.kv_heads;
  Choice choice;
  if (group <= kNarrowRows) choice.narrow = narrow;
  if (group > kNarrowRows || std::int64_t{group} * spec.max_query_len > kNarrowRows) {
    choice.wide = wide;
  }
  // A wide Hopper block takes a whole SM, so the narrow kernel lands on those that it leaves.
  if (choice.wide && choice.narrow && limits.hopper_kernels && limits.sms > 1) {
    choice.shared_sms = std::min(limits.sms, kMaxBlocks / narrow.config.blocks_per_sm);
  }
  return choice;
}

}  // namespace pagewarp::attn
