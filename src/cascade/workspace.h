// How a cascade's workspace is laid out: its tags, each token's places, the levels' states, and
// then the levels' own workspaces. Each `spec` has been checked.
#pragma once

#include <cstddef>
#include <vector>

#include "merge/kernels/problem.h"
#include "pagewarp/cascade.h"

namespace pagewarp::cascade {

/// The plan of one level, whose output is a float32 state.
AttentionSpec level_spec(const CascadeSpec& spec, int level);

struct Workspace {
  merge::ScheduleTags* tags;
  int* positions;   ///< [level, token]
  int* group_ends;  ///< [level, token]
  float* outs;      ///< [level, token, head, column]
  float* lses;      ///< [level, token, head]
  std::vector<TensorView> levels;
};

WorkspaceSize workspace_size(const CascadeSpec& spec);

/// What the minimum size leaves over goes to the levels, in proportion to what they could use.
Workspace lay_out_workspace(const CascadeSpec& spec, void* base, std::size_t bytes);

}  // namespace pagewarp::cascade
