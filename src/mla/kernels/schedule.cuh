// Divides a batch among teams, in one block. Thread t finds boundary t.
//
// It tries up to three divisions, and keeps the one whose busiest team ends first: even shares
// moved to the nearest edge of a group, even shares for all teams, and even shares for a whole
// number of teams to a group. With the last, groups of equal length leave each team one piece.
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
    Division best = divide(args_.teams, false);
    // No division beats an even share, so most large batches need no other try.
    const bool may_gain = (best.cost - args_.split_cost.least) * args_.teams > groups_.cost;
    const int teams =
        static_cast<int>(lesser<i64>(groups_.steps() / kLeastPieceSteps, args_.teams));
    if (!args_.may_split || !may_gain || teams < 2) return best.boundary;

    const auto consider = [&](int used_teams) {
      Division division = divide(used_teams, true);
      division.cost += args_.split_cost.of(groups_.count, used_teams, args_.teams);
      if (division.cost < best.cost) best = division;
    };
    const int aligned_teams = teams - (teams % groups_.count);
    if (aligned_teams > groups_.count && aligned_teams < teams) consider(aligned_teams);
    consider(teams);
    return best.boundary;
  }

  PW_INLINE Split split_at(Boundary own) const {
    const int team = ptx::thread_index();
    boundaries_.set(team, own);
    ptx::sync_block();
    if (own.step == 0) return {};
    const Group group = ptx::load_global(args_.lists.groups + own.group);
    const int first_team = last_where(0, team, [&](int i) {
      const Boundary boundary = boundaries_[i];
      return boundary.group < own.group || boundary.step == 0;
    });
    const int last_team =
        last_where(team, args_.teams, [&](int i) { return boundaries_[i].group == own.group; });
    return Split::of(group, args_.heads.value, args_.group_rows.value, first_team, last_team);
  }

 private:
  /// Even shares for the first `teams`. If `splits`, each has at least kLeastPieceSteps.
  PW_INLINE Division divide(int teams, bool splits) {
    const int team = ptx::thread_index();
    const Boundary own = team < teams ? boundary_near(groups_.cost * team / teams, splits)
                                      : Boundary{groups_.count, 0};
    const i64 reached = groups_.start(own.group) + (i64{own.step} * kStepCost);
    reached_.set(team, reached + (own.step > 0 ? kPieceCost : 0));
    ptx::sync_block();
    return {own, scan_.max(team < teams ? reached_[team + 1] - reached : i64{0}).total};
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
