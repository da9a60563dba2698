// Checks the inputs and outputs of a run.
#pragma once

#include "attention/kernels/problem.h"
#include "core/checks.h"
#include "pagewarp/attention.h"

namespace pagewarp::attn {

/// Fills in the problem's rows, sizes and heads.
void add_tensors(const Checker& check, const AttentionSpec& spec, const AttentionTensors& tensors,
                 KvLayout layout, Problem& problem);

}  // namespace pagewarp::attn
