// Checks a user's variant, and the arguments that a run gives it.
#pragma once

#include "attention/kernels/problem.h"
#include "core/checks.h"
#include "pagewarp/attention.h"

namespace pagewarp::attn {

/// All but the meaning of its source, which only the compiler can judge.
void check_variant(const Checker& check, const AttentionVariant& variant);

/// The problem already has its tensors and its sinks.
void add_variant(const Checker& check, const AttentionSpec& spec, const AttentionOptions& options,
                 Problem& problem);

}  // namespace pagewarp::attn
