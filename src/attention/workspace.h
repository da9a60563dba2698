// How a plan's workspace is laid out: the status, each kernel's lists, then slots for partial
// results.
#pragma once

#include <cstddef>

#include "attention/choose.h"
#include "attention/kernels/work.h"
#include "pagewarp/attention.h"

namespace pagewarp::attn {

WorkspaceSize workspace_size(const AttentionSpec& spec, const Choice& choice);

/// The schedule's arguments that do not change from step to step, pointing into `workspace`.
/// Whatever the minimum size leaves over becomes slots.
ScheduleArgs lay_out_workspace(const AttentionSpec& spec, const Choice& choice, void* workspace,
                               std::size_t bytes);

}  // namespace pagewarp::attn
