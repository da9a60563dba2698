#include "mla/choose.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "mla/kernels/portable_shape.h"
#include "mla/kernels/schedule_args.h"
#include "runtime/tuning.h"

namespace pagewarp::mla {
namespace {

constexpr int kHopperTileRows = 64;
constexpr int kMaxTeamSize = 4;
constexpr int kMaxVerifiedTokens = 8;

/// On an H100 the merge takes over a step, and a partial result from every block a step for each
/// 16 rows of its tile.
SplitCost split_cost_for(int rows) { return {3 * kStepCost / 2, kStepCost * rows / 16}; }

/// The largest team that leaves the fewest blocks idle in a request's last group. One block alone
/// would leave none, but shares no keys.
int team_size_for(int tiles, int most) {
  int best = std::min(tiles, most);
  for (int size = best - 1; size >= 2; --size) {
    if (round_up(tiles, size) < round_up(tiles, best)) best = size;
  }
  return best;
}

/// For requests of at most `request_rows`, and teams that need take no more than `team_rows`.
Choice choose(const DeviceLimits& limits, bool sparse, int request_rows, int team_rows,
              int max_team_size) {
  Choice choice{.limits = limits,
                .sparse = sparse,
                .tile_rows = limits.hopper_kernels ? kHopperTileRows : kPortableTileRows};
  choice.team_size =
      team_size_for(ceil_div(team_rows, choice.tile_rows), std::min(max_team_size, limits.sms));
  const int most_teams = std::min(limits.sms / choice.team_size, kMaxTeams);

  const Tuning tuning;
  choice.teams = std::clamp(tuning.take("mla", "teams").value_or(most_teams), 1, most_teams);
  const std::optional<int> split = tuning.take("mla", "split");
  choice.may_split = choice.teams > 1 && split != 0;
  constexpr SplitCost kForcedSplit{.least = -(1 << 30)};
  choice.split_cost =
      split ? kForcedSplit : split_cost_for(std::min(request_rows, choice.tile_rows));
  return choice;
}

/// Groups of `group_steps`, of which each team has `team_steps`.
struct Shares {
  int group_steps;
  int team_steps;
  i64 cost;
};

Shares cheaper(const Shares& first, const Shares& second) {
  return second.cost < first.cost ? second : first;
}

/// A team has up to `team_pieces` pieces.
Shares split_shares(const Choice& choice, int groups, int group_steps, int team_steps,
                    int team_pieces) {
  const int used_teams = ceil_div(groups * group_steps, team_steps);
  return {group_steps, team_steps,
          (i64{team_steps} * kStepCost) + (i64{team_pieces} * kPieceCost) +
              choice.split_cost.of(groups, used_teams, choice.teams)};
}

/// A whole number of teams to a group, which may pad it with empty steps.
Shares aligned_shares(const Choice& choice, int groups, int steps, int least_steps) {
  const int team_steps = std::max(ceil_div(steps, choice.teams / groups), least_steps);
  return split_shares(choice, groups, round_up(steps, team_steps), team_steps, 1);
}

Shares even_shares(const Choice& choice, int groups, int steps) {
  const int team_steps = std::max(ceil_div(groups * steps, choice.teams), kLeastPieceSteps);
  return split_shares(choice, groups, steps, team_steps, ceil_div(team_steps - 1, steps) + 1);
}

}  // namespace

Choice choose_dense(const MlaSpec& spec, const DeviceLimits& limits) {
  const int rows = spec.max_query_len * spec.heads;
  // A plan for prefill also decodes, where a team wider than one token would idle.
  return spec.max_query_len <= kMaxVerifiedTokens ? choose(limits, false, rows, rows, kMaxTeamSize)
                                                  : choose(limits, false, rows, spec.heads, 2);
}

Choice choose_sparse(int heads, const DeviceLimits& limits) {
  return choose(limits, true, heads, heads, kMaxTeamSize);
}

Uniform divide_uniformly(const Choice& choice, const Problem& problem) {
  const int groups_per_token = ceil_div(problem.heads.value, choice.group_rows());
  const int all_groups = problem.query_tokens * groups_per_token;
  const int groups = all_groups % choice.teams;  // Those that whole waves leave.
  const int steps = ceil_div(problem.slots.width, kStepKeys);

  // A group that is not split runs to the end of its keys, so it may count as one step.
  Shares best{1, 1, (i64{steps} * kStepCost) + kPieceCost};
  const bool countable = i64{groups} * steps <= std::numeric_limits<int>::max() / 2;
  if (choice.may_split && groups > 0 && countable && steps > 1) {
    if (2 * groups <= choice.teams) {
      best = cheaper(best, aligned_shares(choice, groups, steps, kLeastPieceSteps));
      best = cheaper(best, aligned_shares(choice, groups, steps, 1));
    }
    best = cheaper(best, even_shares(choice, groups, steps));
  }
  return {.groups_per_token = Divisor::of(groups_per_token),
          .group_steps = Divisor::of(best.group_steps),
          .dealt_groups = all_groups - groups,
          .team_steps = best.team_steps,
          .steps = groups * best.group_steps};
}

}  // namespace pagewarp::mla
