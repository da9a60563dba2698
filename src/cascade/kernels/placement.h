// Where each query token stands in each level of a cascade. The kernel and the CPU share it.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/visibility.h"
#include "device/types.h"
#include "merge/kernels/problem.h"

namespace pagewarp::cascade {

constexpr int kMaxLevels = merge::kMaxStates;
constexpr int kPlaceThreads = 256;
constexpr int kPlaceSharedBytes = 512 + (16 * kPlaceThreads);

/// A group of a level: rows [start, end) of `q`. Attention writes no state for an empty one.
struct Group {
  int start;
  int end;
  int kv_len;

  [[nodiscard]] constexpr bool has(int token) const { return token >= start && token < end; }
};

/// Reads group `b` within the bounds that attention applies. Attention reports the faults.
template <class Load>
constexpr Group read_group(const attn::BatchIndex& level, int b, Load load) {
  u32 faults = 0;
  const attn::Request request = attn::read_request(level, b, load, faults);
  return {request.query_start, request.query_start + request.query_len, request.kv_len};
}

struct Placement {
  attn::BatchIndex levels[kMaxLevels];
  int level_count;
  int tokens;       ///< The most that a batch may have.
  int* positions;   ///< [level, token]: counted from the level's first key.
  int* group_ends;  ///< [level, token], as merge::Coverage reads them.
  merge::ScheduleTags* tags;
  u32 plan_tag;

  /// Places a token in every level. `find(level)` returns the group that has it, or one that has
  /// not.
  template <class Find, class Store>
  constexpr void place(int token, Find find, Store store) const {
    i64 position = 0;
    for (int level = level_count - 1; level >= 0; --level) {
      const Group group = find(level);
      const bool found = group.has(token);
      if (level == level_count - 1) {
        // A row that is no request's stands far off, so that no window reaches a key for its sake.
        position = found ? token - group.end : attn::kMaxPosition;
      }
      if (found) position += group.kv_len;
      if (token >= tokens) continue;
      const i64 entry = (i64{level} * tokens) + token;
      store(positions + entry, static_cast<int>(lesser<i64>(position, attn::kMaxPosition)));
      store(group_ends + entry, found ? group.end : merge::Coverage::kNoGroup);
    }
  }
};

}  // namespace pagewarp::cascade
