#include "cascade/workspace.h"

#include <algorithm>
#include <cstdint>

#include "device/types.h"

namespace pagewarp::cascade {
namespace {

constexpr std::size_t kAlignment = 128;

std::size_t aligned(std::size_t bytes) { return round_up(bytes, kAlignment); }

/// The bytes of each part.
struct Sizes {
  explicit Sizes(const CascadeSpec& spec) {
    const AttentionSpec& attention = spec.attention;
    const auto tokens = static_cast<std::size_t>(spec.levels) * attention.max_query_tokens;
    places = aligned(tokens * sizeof(int));
    lses = aligned(tokens * attention.query_heads * sizeof(float));
    outs = aligned(tokens * attention.query_heads * attention.value_dim * sizeof(float));
    total.minimum = total.preferred = kAlignment + (2 * places) + outs + lses;
    for (int level = 0; level < spec.levels; ++level) {
      const WorkspaceSize size = attention_workspace_size(level_spec(spec, level));
      levels.push_back({aligned(size.minimum), aligned(size.preferred)});
      total.minimum += levels.back().minimum;
      total.preferred += levels.back().preferred;
    }
  }

  std::size_t places;
  std::size_t outs;
  std::size_t lses;
  std::vector<WorkspaceSize> levels;
  WorkspaceSize total;
};

}  // namespace

AttentionSpec level_spec(const CascadeSpec& spec, int level) {
  AttentionSpec attention = spec.attention;
  attention.out_dtype = DType::kFloat32;
  if (level < spec.levels - 1) attention.max_query_len = attention.max_query_tokens;
  return attention;
}

WorkspaceSize workspace_size(const CascadeSpec& spec) { return Sizes(spec).total; }

Workspace lay_out_workspace(const CascadeSpec& spec, void* base, std::size_t bytes) {
  const Sizes sizes(spec);
  auto* next = static_cast<std::byte*>(base);
  const auto take = [&](std::size_t count) -> void* { return (next += count) - count; };
  Workspace workspace{.tags = static_cast<merge::ScheduleTags*>(take(kAlignment)),
                      .positions = static_cast<int*>(take(sizes.places)),
                      .group_ends = static_cast<int*>(take(sizes.places)),
                      .outs = static_cast<float*>(take(sizes.outs)),
                      .lses = static_cast<float*>(take(sizes.lses))};

  const WorkspaceSize& total = sizes.total;
  const double share = bytes >= total.preferred
                           ? 1.0
                           : static_cast<double>(bytes - total.minimum) /
                                 static_cast<double>(total.preferred - total.minimum);
  for (const WorkspaceSize& size : sizes.levels) {
    const auto extra =
        static_cast<std::size_t>(share * static_cast<double>(size.preferred - size.minimum));
    const std::size_t count = size.minimum + (extra / kAlignment * kAlignment);
    workspace.levels.push_back(TensorView::contiguous(
        take(count), DType::kUInt8, spec.attention.device, {static_cast<std::int64_t>(count)}));
  }
  return workspace;
}

}  // namespace pagewarp::cascade
