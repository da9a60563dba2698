// Checks the options of a run that change its scores or scale its tensors.
#pragma once

#include <optional>

#include "attention/kernels/problem.h"
#include "core/checks.h"
#include "pagewarp/attention.h"

namespace pagewarp::attn {

Visibility check_visibility(const Checker& check, bool causal, std::optional<int> window_left);

/// The scale, the soft cap, ALiBi, sinks and RoPE.
void add_score_options(const Checker& check, const AttentionSpec& spec,
                       const AttentionOptions& options, Problem& problem);

/// The scales of `tensors`, which have been checked.
void add_scales(const Checker& check, const AttentionSpec& spec, const AttentionTensors& tensors,
                const AttentionOptions& options, Problem& problem);

}  // namespace pagewarp::attn
