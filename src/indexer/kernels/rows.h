// Which keys each query row has, and what they cost. Host and device share these definitions.
//
// A group is the adjacent rows that meet the keys together: those of a request, or a few ragged
// ones. A step is the keys that a warpgroup scores at once.
#pragma once

#include "device/types.h"

namespace pagewarp::indexer {

inline constexpr int kMaxTokens = 8;
inline constexpr int kMaxKeys = 1 << 27;
inline constexpr int kMaxRows = 1 << 24;
inline constexpr int kMaxScheduledRequests = 16384;

inline constexpr int kWarpKeys = 32;
inline constexpr int kStepKeys = 4 * kWarpKeys;

/// Starting on a group takes about as long as this many steps.
inline constexpr int kStartCost = 2;

constexpr int cost_of(int steps) { return steps > 0 ? kStartCost + steps : 0; }

/// The steps that are done once `cost` has been spent on a group.
constexpr int steps_after(int cost) { return greater(cost - kStartCost, 0); }

struct alignas(8) Span {
  int begin;
  int end;

  [[nodiscard]] constexpr bool empty() const { return end <= begin; }
  [[nodiscard]] constexpr bool has(int key) const { return begin <= key && key < end; }
};

/// `load` reads an int from the memory that the tensors are in.
struct Rows {
  const int* starts;  ///< Null if every row starts at key 0.
  const int* ends;
  i64 start_stride;  ///< Between rows.
  i64 group_stride;  ///< Of `ends`, like the next.
  i64 token_stride;
  int count;
  int groups;
  int tokens;      ///< The rows of each group. The last may have fewer.
  bool staggered;  ///< `ends` is for a group's last row, and each row before has one key less.
  int key_limit;

  [[nodiscard]] constexpr int tokens_of(int group) const {
    return lesser(tokens, count - (group * tokens));
  }

  /// As the caller gave it.
  template <class Load>
  [[nodiscard]] constexpr Span asked(int group, int token, Load load) const {
    const int begin =
        starts == nullptr ? 0 : load(starts + (((group * tokens) + token) * start_stride));
    const int end = load(ends + (group * group_stride) + (token * token_stride));
    return {begin, staggered ? greater(end, 0) - (tokens - 1 - token) : end};
  }

  [[nodiscard]] constexpr bool is_cut(Span span) const {
    return !span.empty() && (span.begin < 0 || span.end > key_limit);
  }

  [[nodiscard]] constexpr Span bounded(Span span) const {
    const int begin = clamp(span.begin, 0, key_limit);
    return {begin, clamp(span.end, begin, key_limit)};
  }

  /// The least span that holds the keys of all the group's rows.
  template <class Load>
  [[nodiscard]] constexpr Span of_group(int group, Load load) const {
    Span all{key_limit, 0};
    PW_NO_UNROLL
    for (int token = staggered ? tokens - 1 : 0; token < tokens_of(group); ++token) {
      const Span row = bounded(asked(group, token, load));
      if (!row.empty()) all = {lesser(all.begin, row.begin), greater(all.end, row.end)};
    }
    return all;
  }

  /// For rows that start at key 0.
  template <class Load>
  [[nodiscard]] constexpr int cost(int group, Load load) const {
    return cost_of(ceil_div(of_group(group, load).end, kStepKeys));
  }
};

/// A row of a schedule: where one share of the work ends and the next begins.
struct Boundary {
  int group;
  int step;
};

struct ScheduleProblem {
  Rows rows;
  Boundary* boundaries;
  int shares;

  /// The cost that lies before a boundary.
  [[nodiscard]] constexpr i64 target(int boundary, i64 total) const {
    return total * boundary / shares;
  }

  /// The place that lies `cost` past the start of `group`, and at most at the start of `end`.
  template <class Load>
  [[nodiscard]] constexpr Boundary advance(int group, int end, i64 cost, Load load) const {
    for (; group < end; ++group) {
      const int own = rows.cost(group, load);
      if (cost < own) return {group, steps_after(static_cast<int>(cost))};
      cost -= own;
    }
    return {end, 0};
  }
};

inline constexpr int kScheduleThreads = 1024;
inline constexpr int kScanBytes = 512;
inline constexpr int kScheduleSharedBytes = kScanBytes + (kScheduleThreads * 8);

}  // namespace pagewarp::indexer
