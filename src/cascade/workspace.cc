#include "cascade/workspace.h"

#include <algorithm>
#include <cstdint>

#include "attention/plan_state.h"
#include "core/arena.h"
#include "device/types.h"

namespace pagewarp::cascade {
namespace {

/// All that comes before the levels' own workspaces.
Workspace lay_out_states(const CascadeSpec& spec, Arena& arena) {
  const AttentionSpec& attention = spec.attention;
  const auto tokens = static_cast<std::size_t>(spec.levels) * attention.max_query_tokens;
  return {.tags = arena.take<merge::ScheduleTags>(1),
          .positions = arena.take<int>(tokens),
          .group_ends = arena.take<int>(tokens),
          .outs = arena.take<float>(tokens * attention.query_heads * attention.value_dim),
          .lses = arena.take<float>(tokens * attention.query_heads)};
}

/// Both are whole lines of an Arena.
WorkspaceSize level_size(const CascadeSpec& spec, int level) {
  const WorkspaceSize size = attention_workspace_size(level_spec(spec, level));
  return {round_up(size.minimum, Arena::kLineBytes), round_up(size.preferred, Arena::kLineBytes)};
}

}  // namespace

AttentionSpec level_spec(const CascadeSpec& spec, int level) {
  AttentionSpec attention = spec.attention;
  attention.out_dtype = DType::kFloat32;
  if (level < spec.levels - 1) attention.max_query_len = attention.max_query_tokens;
  return attention;
}

WorkspaceSize workspace_size(const CascadeSpec& spec) {
  Arena arena;
  lay_out_states(spec, arena);
  WorkspaceSize total{arena.used(), arena.used()};
  for (int level = 0; level < spec.levels; ++level) {
    const WorkspaceSize size = level_size(spec, level);
    total = {total.minimum + size.minimum, total.preferred + size.preferred};
  }
  return total;
}

Workspace lay_out_workspace(const CascadeSpec& spec, void* base, std::size_t bytes) {
  Arena arena(base);
  Workspace workspace = lay_out_states(spec, arena);
  const double share = attn::share_of_extra(workspace_size(spec), bytes);
  for (int level = 0; level < spec.levels; ++level) {
    const WorkspaceSize size = level_size(spec, level);
    const auto extra =
        static_cast<std::size_t>(share * static_cast<double>(size.preferred - size.minimum));
    const std::size_t count = size.minimum + (extra / Arena::kLineBytes * Arena::kLineBytes);
    workspace.levels.push_back(TensorView::contiguous(arena.take<u8>(count), DType::kUInt8,
                                                      spec.attention.device,
                                                      {static_cast<std::int64_t>(count)}));
  }
  return workspace;
}

}  // namespace pagewarp::cascade
