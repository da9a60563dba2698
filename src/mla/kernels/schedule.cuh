// Divides a batch among teams, in one block. Thread t finds boundary t.
//
// It tries a few divisions, and keeps the one whose busiest team ends first: even shares moved to
// the nearest edge of a group, even shares for all teams, and even shares for a whole number of
// teams to a group. With the last, groups of equal length leave each team one piece. If there are
// more groups than teams, it also tries whole waves, and shares of only the groups that are left.
// If there are no more steps than teams, it tries a step for each.
#pragma once

#include "attention/kernels/work.h"
#include "device/block_scan.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "mla/kernels/schedule_args.h"
#include "mla/kernels/schedule_groups.cuh"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

/// A thread's boundary, and the time that the whole division takes.
struct Division {
  Boundary boundary;
  i64 cost;
};

/// Every thread of the block calls each public member.
class Divider {
 public:
  static constexpr int kSharedBytes = kScheduleThreads * (sizeof(i64) + sizeof(Boundary));

  PW_INLINE Divider(const ScheduleArgs& args, const GroupList& groups, ScheduleScan& scan,
                    ptx::SharedAddress scratch)
      : args_(args), groups_(groups), scan_(scan), reached_{scratch} {}

  PW_INLINE Boundary best_boundary() {
    const Boundary whole = even_share({}, args_.teams, false);
    Division best{whole, cost_of({}, whole)};
    // No division beats an even share, so most large batches need no other try.
    const bool may_gain = (best.cost - args_.split_cost.least) * args_.teams > groups_.cost;
    if (!args_.may_split || !may_gain) return best.boundary;

    try_splits({}, best);
    if (groups_.count > args_.teams) try_splits(deal_waves(), best);
    return best.boundary;
  }

  PW_INLINE Split split_at(Boundary own) const {
    const int team = ptx::thread_index();
    boundaries_.set(team, own);
    ptx::sync_block();
    // A stretch that starts between two groups may still end inside one.
    const int cutter = own.step > 0 || team >= args_.teams ? team : team + 1;
    const Boundary cut = boundaries_[cutter];
    if (cut.step == 0) return {};
    const Group group = ptx::load_global(args_.lists.groups + cut.group);
    const int first_team = last_where(0, cutter, [&](int i) {
      const Boundary boundary = boundaries_[i];
      return boundary.group < cut.group || boundary.step == 0;
    });
    const int last_team =
        last_where(cutter, args_.teams, [&](int i) { return boundaries_[i].group == cut.group; });
    return Split::of(group, args_.heads.value, args_.group_rows.value, first_team, last_team,
                     boundaries_[first_team].step == 0);
  }

 private:
  /// The groups that are dealt out whole, and the cost of those that this thread's team gets.
  struct Waves {
    int groups;
    i64 own_cost;
  };

  [[nodiscard]] PW_INLINE Waves deal_waves() const {
    Waves waves{.groups = groups_.count - (groups_.count % args_.teams)};
    if (ptx::thread_index() >= args_.teams) return waves;
    for (int group = ptx::thread_index(); group < waves.groups; group += args_.teams) {
      waves.own_cost += groups_.start(group + 1) - groups_.start(group);
    }
    return waves;
  }

  PW_INLINE void try_splits(const Waves& waves, Division& best) {
    const int groups = groups_.count - waves.groups;
    const i64 steps = groups_.steps_from(waves.groups);
    const auto consider = [&](int teams, Boundary own) {
      const i64 cost = cost_of(waves, own) + args_.split_cost.of(groups, teams, args_.teams) +
                       (teams % groups == 0 ? 0 : reread_cost(steps, teams));
      if (cost < best.cost) best = {own, cost};
    };
    if (steps > groups && steps <= args_.teams) {
      consider(static_cast<int>(steps), single_step(waves));
    }
    const int teams = static_cast<int>(lesser<i64>(steps / kLeastPieceSteps, args_.teams));
    if (teams < 2) return;
    const int aligned_teams = teams - (teams % groups);
    if (aligned_teams > groups && aligned_teams < teams) {
      consider(aligned_teams, even_share(waves, aligned_teams, true));
    }
    consider(teams, even_share(waves, teams, true));
  }

  /// The groups of a request find each other's keys in L2 only while they keep in step. Shares that
  /// are not aligned read them from memory again, unless L2 holds them all.
  [[nodiscard]] PW_INLINE i64 reread_cost(i64 steps, int teams) const {
    const bool mostly_shared = 3 * groups_.distinct_steps <= 2 * groups_.steps_from(0);
    if (!mostly_shared || groups_.distinct_steps <= kCachedSteps || teams <= args_.streaming_teams)
      return 0;
    return (steps * kStepCost / args_.streaming_teams) - (steps * kStepCost / teams);
  }

  /// The time of the busiest team.
  PW_INLINE i64 cost_of(const Waves& waves, Boundary own) {
    const int team = ptx::thread_index();
    const i64 reached = groups_.start(own.group) + (i64{own.step} * kStepCost);
    reached_.set(team, reached + (own.step > 0 ? kPieceCost : 0));
    ptx::sync_block();
    const i64 share = team < args_.teams ? reached_[team + 1] - reached : 0;
    return scan_.max(waves.own_cost + share).total;
  }

  /// Gives the first teams one step each of what the waves leave.
  [[nodiscard]] PW_INLINE Boundary single_step(const Waves& waves) const {
    const i64 step = groups_.steps_before(waves.groups) + ptx::thread_index();
    const int group = last_where(waves.groups, groups_.count,
                                 [&](int i) { return groups_.steps_before(i) <= step; });
    return {group,
            group == groups_.count ? 0 : static_cast<int>(step - groups_.steps_before(group))};
  }

  /// Of what the waves leave, for the first `teams`. If `splits`, each has at least
  /// kLeastPieceSteps.
  [[nodiscard]] PW_INLINE Boundary even_share(const Waves& waves, int teams, bool splits) const {
    const int team = ptx::thread_index();
    if (team >= teams) return {groups_.count, 0};
    const i64 dealt = groups_.start(waves.groups);
    return boundary_near(dealt + ((groups_.cost - dealt) * team / teams), splits);
  }

  /// Inside a group, positions that are two steps' cost apart never give the same step: a group
  /// that can be split has at least four, so they come to two thirds or more of its cost.
  [[nodiscard]] PW_INLINE Boundary boundary_near(i64 position, bool splits) const {
    if (groups_.count == 0) return {};
    const int group =
        last_where(0, groups_.count - 1, [&](int i) { return groups_.start(i) <= position; });
    const i64 start = groups_.start(group);
    const i64 cost = groups_.start(group + 1) - start;
    const i64 offset = position - start;
    if (splits) {
      const i64 steps = (cost - kPieceCost) / kStepCost;
      const i64 step = ((offset * steps) + (cost / 2)) / cost;
      if (lesser(step, steps - step) >= kLeastPieceSteps) return {group, static_cast<int>(step)};
    }
    return {2 * offset < cost ? group : group + 1, 0};
  }

  const ScheduleArgs& args_;
  const GroupList& groups_;
  ScheduleScan& scan_;
  SharedArray<i64> reached_;  ///< The cost before each boundary, with that of the piece it ends.
  SharedArray<Boundary> boundaries_{reached_.address(kScheduleThreads)};
};

static_assert(ScheduleScan::kSharedBytes + GroupList::kSharedBytes + Divider::kSharedBytes <=
              kScheduleSharedBytes);

PW_KERNEL(mla_schedule, kScheduleThreads, 1, ScheduleArgs) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  // The last warp seldom has requests, so its wait for this load overlaps the others'.
  if (ptx::thread_index() == kScheduleThreads - 1) {
    attn::WorkspaceHeader* header = args.lists.header;
    ptx::store_global(&header->schedule_tag, args.plan_tag);
    if (ptx::load_global(&header->status).plan_tag != args.plan_tag) {
      ptx::store_global(&header->status, attn::PlanStatus{args.plan_tag, 0});
    }
  }

  const ptx::SharedAddress scratch = ptx::shared_base() + ScheduleScan::kSharedBytes;
  ScheduleScan scan(ptx::shared_base());
  const GroupList groups(args, scan, scratch);
  Divider divider(args, groups, scan, scratch + GroupList::kSharedBytes);
  const Boundary boundary = divider.best_boundary();
  const Split split = divider.split_at(boundary);
  if (ptx::thread_index() <= args.teams) {
    ptx::store_global(args.lists.boundaries + ptx::thread_index(), boundary);
    ptx::store_global(args.lists.splits + ptx::thread_index(), split);
  }
}

}  // namespace pagewarp::mla
