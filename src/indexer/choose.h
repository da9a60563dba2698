// The kernel and the grid for the indexer's logits. Both are pure functions.
#pragma once

#include "indexer/kernels/problem.h"
#include "runtime/device_limits.h"

namespace pagewarp::indexer {

/// For groups of `tokens` rows.
Config choose_config(Form form, int tokens, const DeviceLimits& limits);

/// The grid has `problem.shares * share_blocks` blocks. There must be at least one group.
LogitsArgs divide_work(const Problem& problem, const Config& config, const DeviceLimits& limits);

}  // namespace pagewarp::indexer
