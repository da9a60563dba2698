// The kernel and the division of work for a product. It needs no GPU.
#pragma once

#include <cstddef>
#include <vector>

#include "gemm/formats.h"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"
#include "runtime/device_limits.h"

namespace pagewarp::gemm {

constexpr int kMaxTokens = 1 << 24;
constexpr int kMaxChannels = 1 << 24;
constexpr std::size_t kMostWorkspaceBytes = std::size_t{32} << 20;

struct Choice {
  Config config;
  Splits splits;
};

/// TMA is slow to fill rows that lie outside a tensor, so tiles share the tokens evenly. In a
/// cluster, each block's part must begin at a whole pattern of the swizzle.
constexpr int even_share(int tokens, int tiles, int cluster) {
  return tiles * cluster == 1 ? tokens : round_up(ceil_div(tokens, tiles), 8 * cluster);
}

/// The workspace that the splits take.
std::size_t partial_bytes(const Shape& shape, const Splits& splits, int tokens, int channels);

/// Whether a cluster can add up so many splits, if each of its blocks has this much room for them.
bool cluster_can_sum(const Shape& shape, int splits, int room_bytes);

/// The most tiles that this many rows can make, however they fall to the experts.
constexpr int most_token_tiles(int tokens, int experts, int tile_tokens) {
  return lesser(tokens, (tokens / tile_tokens) + experts);
}

/// The format's choice under PAGEWARP_TUNE, with no more splits than the workspace holds. The
/// config does not depend on the workspace. If grouped, `tokens` is all rows, and nothing is split.
Choice choose(const Form& form, int tokens, int channels, int depth, int experts,
              const DeviceLimits& limits, std::size_t workspace_bytes);

/// One choice for each config that these weights can get, and one that needs a workspace
/// if it has any.
std::vector<Choice> every_choice(const Form& form, int channels, int depth, int experts,
                                 const DeviceLimits& limits);

Division divide(const Choice& choice, const Problem& problem, const DeviceLimits& limits);

int threads_of(const Shape& shape, const DeviceLimits& limits);
int shared_bytes_of(const Config& config, const DeviceLimits& limits);

}  // namespace pagewarp::gemm
