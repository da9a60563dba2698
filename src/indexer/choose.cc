#include "indexer/choose.h"

#include <algorithm>
#include <bit>

namespace pagewarp::indexer {
namespace {

/// With no schedule, shares differ in cost. Up to this many, each has the whole GPU in turn.
constexpr int kMaxWaves = 8;

/// An H100's L2 keeps about 12 MB of written data. More than that reaches memory during the kernel,
/// and costs less time if it streams. Less is better left for `top_k` to find there.
constexpr i64 kMostCachedLogits = 3 << 20;

/// As many as an SM has registers for.
int most_warpgroups(const Config& config) { return config.widens_by_tile() ? 5 : 3; }

bool fits(const Config& config, const DeviceLimits& limits) {
  return config.shared_bytes() <= limits.shared_bytes_for(config.blocks_per_sm);
}

/// Small blocks cover each other's gaps between pieces. One large block holds the queries only
/// once, and on an H100 is at least 6% faster on long MXFP4 requests. Failing both, there are fewer
/// warpgroups, and then fewer tokens in a pass.
Config arrange(Config config, const DeviceLimits& limits) {
  const bool large = config.hopper && config.form.fp4;
  for (;; config.tokens /= 2) {
    for (int total = most_warpgroups(config); total >= (config.tokens == 1 ? 1 : 2); --total) {
      for (const int blocks : {large ? 1 : total, 1}) {
        config.blocks_per_sm = blocks;
        config.warpgroups = total / blocks;
        if (fits(config, limits)) return config;
      }
    }
    if (config.tokens == 1) return config;
  }
}

/// An FP8 stage is refilled as soon as its keys are in registers, so one keeps an H100's memory
/// busy. More only lengthen the queue in front of a block's first keys.
int most_stages(const Config& config) {
  if (config.form.fp4) return config.widens_by_tile() ? 2 : 3;
  return config.hopper && !config.form.ragged ? 1 : 2;
}

}  // namespace

Config choose_config(Form form, int tokens, const DeviceLimits& limits) {
  Config config = arrange({.form = form,
                           .hopper = limits.hopper_kernels,
                           .tokens = static_cast<int>(std::bit_ceil(static_cast<unsigned>(tokens))),
                           .warpgroups = 1,
                           .stages = form.fp4 ? 2 : 1,
                           .blocks_per_sm = 1},
                          limits);
  for (Config deeper = config; ++deeper.stages <= most_stages(config) && fits(deeper, limits);) {
    config = deeper;
  }
  return config;
}

LogitsArgs divide_work(const Problem& problem, const Config& config, const DeviceLimits& limits) {
  const int resident = limits.sms * config.blocks_per_sm;
  const int batches = ceil_div(problem.rows.groups, config.threads());
  LogitsArgs args{};
  args.problem = problem;
  args.problem.streams = i64{problem.rows.count} * problem.rows.key_limit > kMostCachedLogits;
  int blocks = 0;
  // Blocks that can read every length at once divide the work better than a schedule does.
  if (problem.schedule != nullptr && batches > 1) {
    blocks = std::max(resident / problem.shares, 1);
  } else {
    args.problem.schedule = nullptr;
    args.problem.shares = batches;
    args.share_groups = ceil_div(problem.rows.groups, batches);
    blocks = ceil_div(resident * std::min(batches, kMaxWaves), batches);
  }
  args.share_blocks = Divisor::of(blocks);
  args.stretch = ceil_div(1U << 31, static_cast<u32>(blocks));
  return args;
}

}  // namespace pagewarp::indexer
