// What the plans of attention, cascades and MLA have in common.
#pragma once

#include <cstddef>
#include <memory>

#include "attention/kernels/work.h"
#include "core/checks.h"
#include "pagewarp/attention.h"
#include "runtime/cuda_device.h"

namespace pagewarp::attn {

template <class State>
State& live(const Checker& check, const std::unique_ptr<State>& state) {
  if (!state) check.fail("the plan was moved from; use the one it was moved to");
  return *state;
}

/// How far a workspace of `bytes` is from the minimum size to the preferred one, from 0 to 1.
double share_of_extra(WorkspaceSize size, std::size_t bytes);

/// Tells a plan's schedule from that of any other plan, and from what the workspace held before.
u32 new_plan_tag();

/// Waits for `stream`, then returns and clears the faults in a workspace, if they are this plan's.
Status take_faults(CudaDevice& device, WorkspaceHeader* header, u32 plan_tag, Stream stream);

}  // namespace pagewarp::attn
