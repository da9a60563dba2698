#include "gemm/choose.h"

#include <algorithm>
#include <bit>

#include "gemm/formats.h"
#include "gemm/kernels/hopper_layout.h"
#include "runtime/tuning.h"

namespace pagewarp::gemm {
namespace {

constexpr int kMostStages = 8;
constexpr i64 kBandBytes = 16 << 20;

/// Rounds up to nine significant bits. Proposals see only such numbers, which are few enough for
/// `every_choice` to try them all.
int coarse_tokens(int tokens) {
  return round_up(tokens,
                  greater(static_cast<int>(std::bit_floor(static_cast<u32>(tokens))) >> 8, 1));
}

void apply_tuning(Proposal& proposal) {
  const Tuning tuning;
  const auto take = [&](const char* name, int& value) {
    value = tuning.take("gemm", name).value_or(value);
  };
  Shape& shape = proposal.shape;
  take("warpgroups", shape.warpgroups);
  take("slabs", shape.slabs);
  take("columns", shape.columns);
  take("panels", shape.panels);
  take("stages", shape.stages);
  take("cluster", shape.cluster);
  take("blocks_per_sm", shape.blocks_per_sm);
  take("splits", proposal.splits);
  if (const auto token_rows = tuning.take("gemm", "token_rows"))
    shape.token_rows = *token_rows != 0;
}

int stages_that_fit(Config config, const DeviceLimits& limits) {
  const int room = limits.shared_bytes_for(config.shape.blocks_per_sm);
  int& stages = config.shape.stages;
  stages = kMostStages;
  while (stages > 2 && shared_bytes_of(config, limits) > room) --stages;
  return stages;
}

/// The divisor of `count` whose ratio to `wanted` is nearest to 1.
int nearest_divisor(int count, int wanted) {
  if (count <= wanted) return count;
  const auto ratio = [&](int value) {
    return static_cast<double>(greater(value, wanted)) / lesser(value, wanted);
  };
  int best = 1;
  for (int low = 1; low * low <= count; ++low) {
    if (count % low == 0) best = std::ranges::min({best, low, count / low}, {}, ratio);
  }
  return best;
}

/// TMA is slow to fill rows that lie outside a tensor, so tiles share the tokens evenly. In a
/// cluster, each block's part must begin at a whole pattern of the swizzle.
int even_share(int tokens, int tiles, int cluster) {
  return tiles * cluster == 1 ? tokens : round_up(ceil_div(tokens, tiles), 8 * cluster);
}

}  // namespace

int threads_of(const Shape& shape, const DeviceLimits& limits) {
  return limits.hopper_kernels ? HopperLayout{shape}.threads() : 128 * shape.warpgroups;
}

int shared_bytes_of(const Config& config, const DeviceLimits& limits) {
  return limits.hopper_kernels ? HopperLayout{config.shape, !config.form.grouped}.shared_bytes()
                               : config.shape.stages * config.shape.stage_bytes();
}

Choice choose(const Form& form, int tokens, int channels, int depth, int experts,
              const DeviceLimits& limits, std::size_t workspace_bytes) {
  tokens = greater(tokens, 1);
  const Sizes sizes{coarse_tokens(tokens), greater(channels, 1), depth, experts};
  const FormatKernel& kernel = format_of(form.weights).kernel(limits);
  Proposal proposal = kernel.propose(form, sizes, limits);
  Shape& shape = proposal.shape;
  apply_tuning(proposal);
  shape.weight_bytes = kernel.weight_bytes(form, shape);
  if (shape.stages == 0) shape.stages = stages_that_fit({form, shape}, limits);

  const Config config{form, shape};
  if (form.grouped || proposal.splits == 1) return {config, 1};
  const int steps = ceil_div(depth, config.step_depth());
  const auto none_empty = [&](int splits) { return ceil_div(steps, ceil_div(steps, splits)); };
  const int splits = none_empty(proposal.splits);
  const auto room = static_cast<int>(lesser(workspace_bytes, kMostWorkspaceBytes) /
                                     split_bytes(tokens, sizes.channels));
  if (splits <= room) return {config, splits};
  // Fewer splits than fill several waves might leave the last of them nearly empty.
  return {config, none_empty(clamp(room, 1, splits_to_fill(form, shape, sizes, limits)))};
}

std::vector<Choice> every_choice(const Form& form, int channels, int depth, int experts,
                                 const DeviceLimits& limits) {
  std::vector<Choice> choices;
  for (int tokens = 1; tokens <= kMaxTokens; tokens = coarse_tokens(tokens + 1)) {
    const Choice choice =
        choose(form, tokens, channels, depth, experts, limits, kMostWorkspaceBytes);
    const auto known = std::ranges::find(choices, choice.config, &Choice::config);
    if (known == choices.end()) {
      choices.push_back(choice);
    } else {
      known->splits = greater(known->splits, choice.splits);
    }
  }
  return choices;
}

Division divide(const Choice& choice, const Problem& problem, const DeviceLimits& limits) {
  const auto& [form, shape] = choice.config;
  const int token_tiles =
      form.grouped ? most_token_tiles(problem.tokens, problem.experts, shape.tile_tokens())
                   : ceil_div(problem.tokens, shape.tile_tokens());
  const int channel_turns = ceil_div(problem.channels, shape.tile_channels() * shape.cluster);
  const i64 tile_bytes = i64{shape.tile_tokens()} * problem.depth * operand_bytes(form.type);
  const auto band = static_cast<int>(greater(kBandBytes / tile_bytes, i64{1}));
  const i64 turns = i64{token_tiles} * channel_turns * choice.splits;
  const int resident = greater(limits.sms * shape.blocks_per_sm / shape.cluster, 1);
  const int steps = ceil_div(problem.depth, choice.config.step_depth());
  return {.clusters = static_cast<int>(lesser(turns, i64{resident})),
          .token_tiles = token_tiles,
          .tile_tokens = form.grouped ? shape.tile_tokens()
                                      : even_share(problem.tokens, token_tiles, shape.cluster),
          .splits = Divisor::of(choice.splits),
          .channel_turns = Divisor::of(channel_turns),
          .band = Divisor::of(form.grouped ? 1 : nearest_divisor(token_tiles, band)),
          .split_steps = ceil_div(steps, choice.splits),
          .steps = steps};
}

}  // namespace pagewarp::gemm
