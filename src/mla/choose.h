// Chooses the kernel and the teams for a device. It needs no GPU.
#pragma once

#include "mla/kernels/schedule_args.h"
#include "mla/kernels/work.h"
#include "pagewarp/mla.h"
#include "runtime/device_limits.h"

namespace pagewarp::mla {

struct Choice {
  DeviceLimits limits;
  bool sparse;
  int tile_rows;
  int team_size;
  int teams;
  bool may_split;
  SplitCost split_cost;

  [[nodiscard]] int group_rows() const { return team_size * tile_rows; }
};

// These two apply PAGEWARP_TUNE as it is set now.

/// `spec` is a result of `check_spec`.
Choice choose_dense(const MlaSpec& spec, const DeviceLimits& limits);
Choice choose_sparse(int heads, const DeviceLimits& limits);

/// How many teams it takes to use all of the memory's bandwidth.
constexpr int streaming_teams(const DeviceLimits& limits) {
  return limits.hopper_kernels ? ceil_div(limits.sms, 2) : limits.sms;
}

/// The division of sparse MLA whose busiest team ends first, as the schedule kernel makes it.
Uniform divide_uniformly(const Choice& choice, const Problem& problem);

/// The teams that have a stretch of what the waves leave.
constexpr int sharing_teams(const Uniform& uniform) {
  return ceil_div(uniform.steps, uniform.team_steps);
}

constexpr bool splits_groups(const Uniform& uniform) {
  return uniform.team_steps % uniform.group_steps.value != 0;
}

}  // namespace pagewarp::mla
