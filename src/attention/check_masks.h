// Checks the options that hold data for each request: masks and positions.
#pragma once

#include "attention/kernels/problem.h"
#include "core/checks.h"
#include "pagewarp/attention.h"

namespace pagewarp::attn {

/// They must cover `requests`, and the rows of `q`, which the problem already has.
void add_masks_and_positions(const Checker& check, const AttentionSpec& spec,
                             const AttentionOptions& options, int requests, Problem& problem);

/// What more the host can tell of checked masks when it knows the lengths of the only request.
void check_mask_lengths(const Checker& check, const AttentionOptions& options, int query_len,
                        int kv_len);

}  // namespace pagewarp::attn
