#include "attention/workspace.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "attention/kernels/config.h"
#include "attention/plan_state.h"
#include "core/arena.h"

namespace pagewarp::attn {
namespace {

i64 most_items(const AttentionSpec& spec, const KernelConfig& config) {
  const i64 requests = std::min(spec.max_requests, spec.max_query_tokens);
  if (config.kind == KernelKind::kNarrow) return requests * spec.kv_heads;
  const i64 rows = i64{spec.max_query_tokens} * (spec.query_heads / spec.kv_heads);
  return ((rows / config.tile_rows()) + requests) * spec.kv_heads;
}

/// `slot_share` is the part of the slots that could be used, from 0 to 1, that there is room for.
KernelPlan lay_out_kernel(const AttentionSpec& spec, const std::optional<KernelChoice>& choice,
                          double slot_share, Arena& arena) {
  KernelPlan plan{};
  plan.tile_rows = plan.tile_keys =
      Divisor::of(1);  // The schedule divides by these for either kernel.
  if (!choice) return plan;
  const KernelConfig& config = choice->config;
  const bool narrow = config.kind == KernelKind::kNarrow;
  plan.blocks = choice->blocks;
  plan.blocks_per_sm = config.blocks_per_sm;
  plan.tile_rows = Divisor::of(config.tile_rows());
  plan.tile_keys = Divisor::of(config.tile_keys);
  plan.step_shift = narrow ? log2_of(config.math_warps) : 0;
  plan.max_head_shift = choice->max_head_shift;
  plan.max_request_rows = narrow ? kNarrowRows : 0;
  plan.cost = choice->cost;

  const i64 items = most_items(spec, config);
  const int request_rows = spec.max_query_len * (spec.query_heads / spec.kv_heads);
  const int item_rows = std::min(config.tile_rows(), request_rows);
  const int slot_rows = narrow ? item_rows << plan.max_head_shift : round_up(item_rows, 16);
  plan.slots = 2 * static_cast<int>(slot_share * (plan.blocks - 1));
  if (config.segmented) {
    plan.slots *= std::max(config.tile_rows() / slot_rows, 1);  // Each segment takes one.
    plan.segment_steps = kSegmentKeys / config.tile_keys;
  }
  plan.lists.first_block_slot = plan.slots;
  plan.requests = arena.take<Request>(spec.max_requests);
  plan.first_items = arena.take<Vector<int, 2>>(spec.max_requests);
  plan.listed_items = arena.take<ListedItem>(items);
  plan.line = arena.take<i64>(items + 1);
  plan.lists.blocks = arena.take<BlockWork>(plan.blocks);
  plan.lists.items = arena.take<WorkItem>(items + plan.blocks);
  plan.lists.counters = arena.take<u32>(i64{plan.slots} * kCountersPerSlot);
  plan.lists.slot_floats = round_up(slot_rows * partial_row_floats(config.value_dim), 32);
  const int all_slots = plan.slots + (config.segmented ? 2 * plan.blocks : 0);
  plan.lists.partials = arena.take<float>(i64{all_slots} * plan.lists.slot_floats);
  return plan;
}

ScheduleArgs lay_out(const AttentionSpec& spec, const Choice& choice, double slot_share,
                     Arena& arena) {
  ScheduleArgs args{};
  args.header = arena.take<WorkspaceHeader>(1);
  args.wide = lay_out_kernel(spec, choice.wide, slot_share, arena);
  args.narrow = lay_out_kernel(spec, choice.narrow, slot_share, arena);
  args.narrow.lists.wide = {.work = args.wide.lists.blocks,
                            .partials = args.wide.lists.partials,
                            .blocks = args.wide.blocks,
                            .slot_floats = args.wide.lists.slot_floats,
                            .tile_rows = args.wide.tile_rows.value};
  args.group = Divisor::of(spec.query_heads / spec.kv_heads);
  args.kv_heads = spec.kv_heads;
  args.shared_sms = choice.shared_sms;
  return args;
}

std::size_t bytes_for(const AttentionSpec& spec, const Choice& choice, double slot_share) {
  Arena arena;
  lay_out(spec, choice, slot_share, arena);
  return arena.used();
}

}  // namespace

WorkspaceSize workspace_size(const AttentionSpec& spec, const Choice& choice) {
  return {.minimum = bytes_for(spec, choice, 0), .preferred = bytes_for(spec, choice, 1)};
}

ScheduleArgs lay_out_workspace(const AttentionSpec& spec, const Choice& choice, void* workspace,
                               std::size_t bytes) {
  // Every pair of slots adds the same whole number of aligned bytes, so the share is exact.
  const double slot_share = share_of_extra(workspace_size(spec, choice), bytes);
  Arena arena(workspace);
  return lay_out(spec, choice, slot_share, arena);
}

}  // namespace pagewarp::attn
