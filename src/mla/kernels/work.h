// How the work of MLA is divided among blocks. Host and device share it.
//
// Row r of a request is head r % heads of token r / heads. A team is a few adjacent blocks that
// take a tile of rows each and walk the same keys at the same time, so all but one find them in L2.
// A group is the rows that a team takes at once. The first groups may be dealt out whole, in waves
// of one to each team. The steps of the rest are laid end to end, and each team has one stretch of
// them. A group that spans a boundary is split: each piece leaves a partial result, and a second
// kernel merges them.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/work.h"
#include "device/types.h"
#include "mla/kernels/problem.h"

namespace pagewarp::mla {

constexpr int kStepKeys = 64;

struct alignas(16) Group {
  attn::Request request;  ///< In sparse MLA, one token, with its slots for `pages`.
  int first_row;
  int unused;
};

/// Team t works from boundary t up to boundary t + 1. Boundaries never fall, and two are equal only
/// if their step is 0. A group's last piece runs to the end of the keys that it turns out to see.
/// The groups before boundary 0 are those of the waves.
struct alignas(8) Boundary {
  int group;
  int step;
};

/// The first piece of a split group is its team's last, and every other piece is its team's first.
constexpr int slot_of_piece(int team, int first_step) {
  return (2 * team) + (first_step == 0 ? 1 : 0);
}

/// Two slots for each team, each with a row for every row of a group.
struct Partials {
  static constexpr int kRowBytes = kLatentDim * 2;

  u8* rows;                  ///< [slot, row, 512]: weighted means, in the output's type
  Vector<float, 2>* totals;  ///< [slot, row]: the reference and sum of a RowTotal, without sinks

  [[nodiscard]] constexpr u8* row(int index) const { return rows + (i64{index} * kRowBytes); }
};

/// The division that a plan's schedule has made.
struct Listed {
  attn::WorkspaceHeader* header;
  u32 plan_tag;
  const Boundary* boundaries;  ///< One more than there are teams.
  const Group* groups;
};

/// The division of sparse MLA, whose groups all have the same number of steps.
struct Uniform {
  Divisor groups_per_token;
  Divisor group_steps;  ///< At least 1.
  int dealt_groups;     ///< Those of the waves.
  int team_steps;
  int steps;  ///< Of all other groups.

  [[nodiscard]] constexpr Boundary boundary(int team) const {
    const int step = static_cast<int>(lesser<i64>(i64{team} * team_steps, steps));
    const int group = group_steps.quotient(step);
    return {dealt_groups + group, step - (group * group_steps.value)};
  }
};

/// Of the attention kernels and the merge. The former have `teams * team_size` blocks.
struct RunArgs {
  Problem problem;
  Listed listed;
  Uniform uniform;
  Partials partials;
  u32* faults;  ///< May be null.
  int teams;
  Divisor team_size;
};

}  // namespace pagewarp::mla
