#include "cascade/place.h"

#include <algorithm>
#include <array>
#include <vector>

#include "attention/cpu_requests.h"

namespace pagewarp::cascade {
namespace {

/// In the order of their rows. Attention reports the faults.
std::vector<Group> groups_of(const attn::BatchIndex& level) {
  std::vector<Group> groups;
  u32 faults = 0;
  for (const auto& [request, index] : attn::kept_requests(level, faults)) {
    groups.push_back(
        {request.query_start, request.query_start + request.query_len, request.kv_len});
  }
  return groups;
}

}  // namespace

KernelSource place_source(const DeviceLimits& limits) {
  return {.entry = "cascade_place",
          .text = "#include \"cascade/kernels/place.cuh\"\n",
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = kPlaceThreads,
          .shared_bytes = kPlaceSharedBytes};
}

void place_on_cpu(const Placement& placement) {
  std::array<std::vector<Group>, kMaxLevels> groups;
  for (int level = 0; level < placement.level_count; ++level) {
    groups[level] = groups_of(placement.levels[level]);
  }
  for (int token = 0; token < placement.tokens; ++token) {
    const auto find = [&](int level) {
      const auto group = std::ranges::upper_bound(groups[level], token, {}, &Group::end);
      return group == groups[level].end() ? Group{} : *group;
    };
    placement.place(token, find, [](int* entry, int value) { *entry = value; });
  }
  placement.tags->scheduled = placement.plan_tag;
}

}  // namespace pagewarp::cascade
