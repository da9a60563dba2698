#include "gemm/choose.h"

#include <algorithm>
#include <bit>

#include "gemm/formats.h"
#include "gemm/kernels/hopper_layout.h"
#include "runtime/tuning.h"

namespace pagewarp::gemm {
namespace {

constexpr int kMostStages = 8;
constexpr int kMostInCluster = 8;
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
  if (const auto splits = tuning.take("gemm", "splits")) proposal.splits = {*splits};
  take("whole_tiles", proposal.splits.whole_tiles);
  if (const auto in_cluster = tuning.take("gemm", "sums_in_cluster"))
    proposal.splits.in_cluster = *in_cluster != 0;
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

/// The proposed splits, cut to what the depth, the shared memory and the workspace allow.
Splits possible_splits(const Config& config, Splits splits, const Sizes& sizes,
                       const DeviceLimits& limits, std::size_t workspace_bytes) {
  const auto& [form, shape] = config;
  const int steps = ceil_div(sizes.depth, config.step_depth());
  const auto none_empty = [&](int count) { return ceil_div(steps, ceil_div(steps, count)); };
  splits.count = none_empty(splits.count);
  if (splits.count == 1 || splits.whole_tiles >= tiles_of(shape, sizes.tokens, sizes.channels))
    return {};
  splits.in_cluster = splits.in_cluster && splits.whole_tiles == 0 && limits.hopper_kernels &&
                      cluster_can_sum(shape, splits.count, shape.stages * shape.stage_bytes());

  const std::size_t wanted = partial_bytes(shape, splits, sizes.tokens, sizes.channels);
  if (wanted <= workspace_bytes) return splits;
  auto room = static_cast<int>(workspace_bytes / (wanted / splits.count));
  // Fewer splits than fill several waves might leave the last of them nearly empty.
  if (splits.whole_tiles == 0)
    room = lesser(room, splits_to_fill(form, shape, sizes, limits).count);
  return room > 1 ? Splits{none_empty(room), splits.whole_tiles} : Splits{};
}

}  // namespace

std::size_t partial_bytes(const Shape& shape, const Splits& splits, int tokens, int channels) {
  if (!splits.need_workspace()) return 0;
  const int rows = even_share(tokens, ceil_div(tokens, shape.tile_tokens()), shape.cluster);
  const i64 parts = (tiles_of(shape, tokens, channels) - splits.whole_tiles) * splits.count;
  return sizeof(u32) * parts * shape.cluster * rows * shape.tile_channels();
}

bool cluster_can_sum(const Shape& shape, int splits, int room_bytes) {
  return shape.cluster == 1 && splits <= kMostInCluster &&
         HopperLayout{shape}.received_bytes(splits) <= room_bytes;
}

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
  if (form.grouped) return {config};
  return {config, possible_splits(config, proposal.splits, {tokens, sizes.channels, depth, experts},
                                  limits, lesser(workspace_bytes, kMostWorkspaceBytes))};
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
    } else if (choice.splits.need_workspace()) {
      known->splits = choice.splits;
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
  const Splits& splits = choice.splits;
  const int tiles = token_tiles * channel_turns;
  const int whole_tiles = splits.count == 1 ? tiles : splits.whole_tiles;
  const int turns = whole_tiles + ((tiles - whole_tiles) * splits.count);
  const int resident = greater(limits.sms * shape.blocks_per_sm / shape.cluster, 1);
  const int steps = ceil_div(problem.depth, choice.config.step_depth());
  return {.clusters = splits.in_cluster ? turns : lesser(turns, resident),
          .token_tiles = token_tiles,
          .tile_tokens = form.grouped ? shape.tile_tokens()
                                      : even_share(problem.tokens, token_tiles, shape.cluster),
          .whole_tiles = whole_tiles,
          .splits = Divisor::of(splits.count),
          .channel_turns = Divisor::of(channel_turns),
          .band = Divisor::of(form.grouped ? 1 : nearest_divisor(token_tiles, band)),
          .split_steps = ceil_div(steps, splits.count),
          .steps = steps};
}

}  // namespace pagewarp::gemm
