// One merge of attention states, as the kernel and the CPU see it once it has been checked.
#pragma once

#include "attention/kernels/problem.h"
#include "device/row_lanes.h"
#include "device/types.h"

namespace pagewarp::merge {

constexpr int kMaxStates = 8;
constexpr int kMaxDim = 1024;
constexpr int kSpan = 8;  ///< Columns that a lane takes at a time.

struct Config {
  Element type;
  Element out_type;
  int states;
  int dim;
  bool partial;  ///< Whether the problem has a Coverage.

  [[nodiscard]] constexpr RowLanes row_lanes() const { return RowLanes::of(dim / kSpan); }
  friend constexpr bool operator==(const Config&, const Config&) = default;
};

struct StateRows {
  attn::HeadRows out;
  attn::HeadRows lse;
};

/// The start of a cascade's workspace. Each word counts only if it is the plan's own tag.
struct ScheduleTags {
  u32 scheduled;  ///< The workspace holds this plan's schedule.
  u32 refused;    ///< A merge found that it did not, and wrote nothing.
};

/// Which tokens the levels of a cascade have written a state for. The other states count as empty,
/// and a token that the last level has not written is not merged.
struct Coverage {
  static constexpr int kNoGroup = 0x7FFFFFFF;

  /// [level, token]: the end of the rows of the token's group, or kNoGroup.
  const int* group_ends;
  i64 level_stride;
  int query_tokens;  ///< Attention drops a group that reaches past the rows of `q`.
  ScheduleTags* tags;
  u32 plan_tag;

  template <class Load>
  [[nodiscard]] constexpr bool has(int level, int token, Load load) const {
    return load(group_ends + (level * level_stride) + token) <= query_tokens;
  }

  template <class Load>
  [[nodiscard]] constexpr bool is_scheduled(Load load) const {
    return load(&tags->scheduled) == plan_tag;
  }
};

struct Problem {
  StateRows states[kMaxStates];
  StateRows merged;  ///< `lse.data` is null if it is not wanted.
  attn::RowScales out_scale;
  Coverage coverage;
  int rows;  ///< Tokens times heads.
  Divisor heads;
  bool lse_base2;  ///< Of the states and of the result.
};

}  // namespace pagewarp::merge
