#include "attention/choose.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "attention/kernels/config.h"
#include "core/element.h"
#include "runtime/tuning.h"

namespace pagewarp::attn {
namespace {

/// The features that take the most shared memory.
constexpr u32 kLargestFeatures = kRope;

KernelConfig base_config(KernelKind kind, const AttentionSpec& spec, u32 features) {
  KernelConfig config{};
  config.kind = kind;
  config.query_type = element_of(spec.dtype);
  config.kv_type = element_of(spec.kv_dtype.value_or(spec.dtype));
  config.out_type = element_of(spec.out_dtype.value_or(spec.dtype));
  config.head_dim = spec.head_dim;
  config.value_dim = spec.value_dim;
  config.features = features;
  config.segmented = spec.batch_invariant;
  config.fragments = config.kv_stages = config.query_stages = config.blocks_per_sm = 1;
  return config;
}

bool fits(const KernelConfig& config, const DeviceLimits& limits) {
  return config.shared_bytes() <= limits.shared_bytes_for(config.blocks_per_sm);
}

/// The registers that a Hopper math thread needs for its scores, weights, sums and queries.
int operand_registers(const KernelConfig& config) {
  const int queries = config.query_in_registers ? config.queries().operand_bytes(1) / 8 : 0;
  return (config.tile_keys / 2) + (config.tile_keys / 4) + (round_up(config.value_dim, 32) / 2) +
         queries;
}

struct HopperTile {
  int keys;
  bool query_in_registers;
  int query_stages;
};

/// The fastest first.
constexpr std::array<HopperTile, 8> kHopperTiles{{{128, true, 1},
                                                  {128, false, 2},
                                                  {128, false, 1},
                                                  {96, false, 2},
                                                  {96, false, 1},
                                                  {80, false, 1},
                                                  {64, false, 2},
                                                  {64, false, 1}}};

/// Whether 16-bit rows take several boxes, and end within a sector of 32 bytes. TMA is then slower
/// than cp.async.
bool splits_sectors(int dim) { return dim > 64 && dim % 16 != 0; }

KernelChoice choose_wide_hopper(const AttentionSpec& spec, const DeviceLimits& limits,
                                u32 features) {
  KernelConfig config = base_config(KernelKind::kWideHopper, spec, features);
  // With small heads the softmax outweighs the products, and a third warpgroup hides more of it.
  const bool three_groups =
      std::max(config.head_dim, config.value_dim) <= 64 && !is_fp8(config.kv_type);
  config.math_warps = three_groups ? 12 : 8;
  config.kv_stages = 2;
  // The rest of a thread's registers go to addresses, the softmax, and whatever the features keep.
  const int registers =
      (three_groups ? 128 : 192) - (config.has(kAlibi | kAnyMask | kVariant) ? 16 : 0);
  const bool converts = config.keys().converted() || config.values().converted();

  // Queries in registers spare shared memory a fifth of its traffic. Otherwise a second buffer lets
  // the next task's arrive early.
  for (const HopperTile tile : kHopperTiles) {
    if (converts && tile.keys % 32 != 0) continue;  // Each warp converts rows eight at a time.
    if (config.segmented && kSegmentKeys % tile.keys != 0) continue;
    config.tile_keys = tile.keys;
    config.query_in_registers = tile.query_in_registers;
    config.query_stages = tile.query_stages;
    if (operand_registers(config) <= registers && fits(config, limits)) break;
  }
  // A third stage lets the loader reach the next task sooner.
  config.kv_stages = 3;
  if (!fits(config, limits)) config.kv_stages = 2;
  const bool boxes_are_slow = !is_fp8(config.kv_type) &&
                              (splits_sectors(config.head_dim) || splits_sectors(config.value_dim));
  return {.config = config,
          .least_box_keys = boxes_are_slow ? config.tile_keys + 1 : 8,
          .cost = {.item = 6, .split = 16, .merge = 4, .least_piece = 2, .step_time = 100}};
}

KernelChoice choose_wide_portable(const AttentionSpec& spec, const DeviceLimits& limits,
                                  u32 features) {
  KernelConfig config = base_config(KernelKind::kWidePortable, spec, kLargestFeatures);
  config.math_warps = 4;
  config.fragments = std::max(config.head_dim, config.value_dim) <= 128 ? 2 : 1;
  config.tile_keys = 32;  // The scores of 64 leave no registers to load operands ahead.
  config.kv_stages = 2;
  config.blocks_per_sm = 2;
  if (!fits(config, limits)) config.kv_stages = 1;
  if (!fits(config, limits)) config.blocks_per_sm = 1;
  config.features = features;
  return {.config = config,
          .cost = {.item = 16, .split = 32, .merge = 8, .least_piece = 4, .step_time = 100}};
}

KernelChoice choose_narrow(const AttentionSpec& spec, const DeviceLimits& limits, u32 features) {
  KernelConfig config = base_config(KernelKind::kNarrow, spec, kLargestFeatures);
  config.math_warps = 8;
  config.tile_keys =
      std::max(config.head_dim, config.value_dim) <= 64 && !is_fp8(config.kv_type) ? 32 : 16;
  config.kv_stages = 2;
  // Beside larger queries and sums, too few registers would be left.
  config.query_in_registers = (config.head_dim / 4) + (round_up(config.value_dim, 32) / 2) <= 144;
  while (!fits(config, limits)) config.math_warps /= 2;
  config.features = features;
  const int rows = std::min(spec.query_heads / spec.kv_heads * spec.max_query_len, kNarrowRows);
  return {.config = config,
          .max_head_shift = 3,
          .cost = {.item = 16,
                   .split = 16,
                   .merge = ceil_div(rows, 8),
                   .most_merged = kMostInOneLevel,
                   .least_piece = 1,
                   .spare_percent = 15,
                   .step_time = 68}};
}

/// Applies the overrides for this kernel, then fills in what follows from its config.
KernelChoice complete(KernelChoice choice, std::string_view name, const AttentionSpec& spec,
                      const DeviceLimits& limits, const Tuning& tuning) {
  const auto tune = [&](std::string_view field, auto& value) {
    if (const auto given = tuning.take(name, field)) {
      value = static_cast<std::remove_reference_t<decltype(value)>>(*given);
    }
  };
  for_each_tuned_field(choice.config, tune);
  tune("max_head_shift", choice.max_head_shift);
  tune("least_box_keys", choice.least_box_keys);
  tune("item_cost", choice.cost.item);
  tune("split_cost", choice.cost.split);
  tune("merge_cost", choice.cost.merge);
  tune("least_piece", choice.cost.least_piece);
  tune("spare_percent", choice.cost.spare_percent);
  tune("step_time", choice.cost.step_time);

  if (choice.config.segmented) choice.cost.least_piece = kSegmentKeys / choice.config.tile_keys / 2;
  choice.blocks = std::min(limits.sms * choice.config.blocks_per_sm, kMaxBlocks);
  choice.max_head_shift =
      std::min({choice.max_head_shift, std::countr_zero(static_cast<unsigned>(spec.kv_heads)),
                std::countr_zero(static_cast<unsigned>(choice.config.math_warps))});
  return choice;
}

}  // namespace

Choice choose_kernels(const AttentionSpec& spec, const DeviceLimits& limits, u32 features,
                      const Tuning& tuning) {
  const auto choose_wide = limits.hopper_kernels ? choose_wide_hopper : choose_wide_portable;
  const KernelChoice wide =
      complete(choose_wide(spec, limits, features), "wide", spec, limits, tuning);
  const KernelChoice narrow =
      complete(choose_narrow(spec, limits, features), "narrow", spec, limits, tuning);

  // The two kernels sum in different orders, so a batch-invariant plan has only one.
  const int group = spec.query_heads / spec.kv_heads;
  Choice choice;
  if (group <= kNarrowRows && !spec.batch_invariant) choice.narrow = narrow;
  if (!choice.narrow || std::int64_t{group} * spec.max_query_len > kNarrowRows) choice.wide = wide;
  if (choice.wide && choice.narrow) {
    choice.wide->cost.least_merged_later = tuning.take("wide", "least_merged_later").value_or(16);
  }
  // A wide Hopper block takes a whole SM, so the narrow kernel lands on those that it leaves.
  if (choice.wide && choice.narrow && limits.hopper_kernels && limits.sms > 1) {
    choice.shared_sms = std::min(limits.sms, kMaxBlocks / narrow.config.blocks_per_sm);
  }
  return choice;
}

}  // namespace pagewarp::attn
