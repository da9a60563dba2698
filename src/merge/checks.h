// Turns the arguments of `merge_states` into what the back ends take, or refuses them.
#pragma once

#include <array>
#include <span>

#include "core/checks.h"
#include "merge/kernels/problem.h"
#include "pagewarp/merge.h"

namespace pagewarp::merge {

/// What refusals call the tensors of each state.
inline constexpr std::array<const char*, kMaxStates> kOutNames = {
    "outs[0]", "outs[1]", "outs[2]", "outs[3]", "outs[4]", "outs[5]", "outs[6]", "outs[7]"};
inline constexpr std::array<const char*, kMaxStates> kLseNames = {
    "lses[0]", "lses[1]", "lses[2]", "lses[3]", "lses[4]", "lses[5]", "lses[6]", "lses[7]"};

struct Merge {
  Config config;
  Problem problem;
};

Merge check_merge(const Checker& check, std::span<const AttentionState> states,
                  const AttentionState& merged, const Scale& out_scale);

}  // namespace pagewarp::merge
