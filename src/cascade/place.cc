#include "cascade/place.h"

#include <algorithm>
#include <array>
#include <vector>

namespace pagewarp::cascade {
namespace {

/// The groups that attention keeps, which are in the order of their rows.
std::vector<Group> groups_of(const attn::BatchIndex& level) {
  std::vector<Group> groups;
  int claimed = 0;
  for (int b = 0; b < level.requests; ++b) {
    const Group group = read_group(level, b, [](const int* entry) { return *entry; });
    if (group.start >= claimed && group.end > group.start) groups.push_back(group);
    claimed = std::max(claimed, group.end);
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
