// The arguments of the kernels that divide a batch's work and merge its pieces.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/work.h"
#include "device/types.h"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

// Costs are times, in eighths of a step.
constexpr int kStepCost = 8;
constexpr int kPieceCost = 2 * kStepCost;  ///< Of starting and finishing a group, or a piece of it.
constexpr int kLeastPieceSteps = 2;        ///< Of even shares.
constexpr int kCachedSteps = 400;          ///< Those whose keys L2 holds.

/// What a run loses by writing and merging partial results.
struct SplitCost {
  int least;
  int piece_a_team;  ///< The rest, if there are as many partial results as teams.

  /// For even shares among `used_teams` of all `teams`.
  [[nodiscard]] constexpr int of(int groups, int used_teams, int teams) const {
    const int shared_teams = used_teams % groups == 0 ? 0 : lesser(groups - 1, used_teams);
    return least + (piece_a_team * (used_teams + shared_teams) / teams);
  }
};

constexpr int kScheduleThreads = 512;
constexpr int kScheduleSharedBytes = 44 * 1024;
constexpr int kMaxTeams = kScheduleThreads - 1;  ///< Each boundary has a thread.

constexpr int kMergeThreads = 512;
constexpr int kMergeBlocksPerTile = 2;

/// The first split group of which a team has a piece. Its pieces belong to consecutive teams.
struct alignas(16) Split {
  int pieces;  ///< 0 if the team has none.
  int first_team;
  int first_row;
  int rows;  ///< That exist.
  int query_start;
  int query_end;
  int first_merger;  ///< The first team, unless that has a piece of an earlier group too.

  static constexpr Split of(const Group& group, int heads, int group_rows, int first_team,
                            int last_team, bool starts_stretch) {
    const attn::Request& request = group.request;
    return {.pieces = last_team - first_team + 1,
            .first_team = first_team,
            .first_row = group.first_row,
            .rows = lesser((request.query_len * heads) - group.first_row, group_rows),
            .query_start = request.query_start,
            .query_end = request.query_start + request.query_len,
            .first_merger = first_team + (starts_stretch ? 0 : 1)};
  }
};

/// The part of the workspace that the schedule writes.
struct ScheduleLists {
  attn::WorkspaceHeader* header;
  Boundary* boundaries;  ///< One more than there are teams.
  Split* splits;         ///< Likewise.
  Group* groups;
  i64* starts;  ///< Scratch: the cost of all earlier groups, for each group and for their end.
};

struct ScheduleArgs {
  attn::BatchIndex batch;
  ScheduleLists lists;
  u32 plan_tag;
  bool causal;
  bool may_split;
  SplitCost split_cost;
  int teams;
  int streaming_teams;
  Divisor heads;
  Divisor group_rows;
};

struct MergeArgs {
  RunArgs run;
  const Split* splits;  ///< Null in sparse MLA.
};

}  // namespace pagewarp::mla
