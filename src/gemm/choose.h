// The kernel and the division of work for a product. It needs no GPU.
#pragma once

#include <cstddef>
#include <vector>

#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"
#include "runtime/device_limits.h"

namespace pagewarp::gemm {

constexpr int kMaxTokens = 1 << 24;
constexpr int kMaxChannels = 1 << 24;
constexpr std::size_t kMostWorkspaceBytes = std::size_t{32} << 20;

struct Choice {
  Config config;
  int splits;  ///< Of the depth.
};

/// The workspace that each of several splits takes.
constexpr std::size_t split_bytes(int tokens, int channels) {
  return sizeof(u32) * tokens * channels;
}

/// The most tiles that this many rows can make, however they fall to the experts.
constexpr int most_token_tiles(int tokens, int experts, int tile_tokens) {
  return lesser(tokens, (tokens / tile_tokens) + experts);
}

/// The format's choice under PAGEWARP_TUNE, with no more splits than the workspace holds. The
/// config does not depend on the workspace. If grouped, `tokens` is all rows, and nothing is split.
Choice choose(const Form& form, int tokens, int channels, int depth, int experts,
              const DeviceLimits& limits, std::size_t workspace_bytes);

/// One choice for each config that these weights can get, with the most splits that it has.
std::vector<Choice> every_choice(const Form& form, int channels, int depth, int experts,
                                 const DeviceLimits& limits);

Division divide(const Choice& choice, const Problem& problem, const DeviceLimits& limits);

int threads_of(const Shape& shape, const DeviceLimits& limits);
int shared_bytes_of(const Config& config, const DeviceLimits& limits);

}  // namespace pagewarp::gemm
