// The frequencies of a rotary embedding, as the kernels take them.
#pragma once

#include "attention/kernels/problem.h"
#include "pagewarp/attention_options.h"

namespace pagewarp::attn {

/// Each thread remembers its last few results, so a model's layers compute them only once.
RopeTurns rope_turns(const Rope& rope, int head_dim);

}  // namespace pagewarp::attn
