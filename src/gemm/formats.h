// What each weight format supplies to the host code that all of them share.
#pragma once

#include "gemm/kernels/problem.h"
#include "runtime/device_limits.h"

namespace pagewarp::gemm {

/// Each is at least 1. If the product is grouped, `tokens` is the rows of all experts.
struct Sizes {
  int tokens;
  int channels;
  int depth;
  int experts;

  /// The tokens that few experts will exceed: their mean, plus two standard deviations.
  [[nodiscard]] int busy_expert_tokens() const;
};

/// Of a product without experts. A cluster's tiles count as one.
constexpr i64 tiles_of(const Shape& shape, int tokens, int channels) {
  return i64{ceil_div(tokens, shape.tile_tokens())} *
         ceil_div(channels, shape.tile_channels() * shape.cluster);
}

/// How the depth is divided between blocks.
struct Splits {
  int count = 1;
  int whole_tiles = 0;  ///< So many come first, and are not split. A cluster's tiles count as one.
  /// Whether a tile's splits are a cluster, which adds them up. Then all tiles are split.
  bool in_cluster = false;

  [[nodiscard]] constexpr bool need_workspace() const { return count > 1 && !in_cluster; }
  friend constexpr bool operator==(const Splits&, const Splits&) = default;
};

struct Proposal {
  /// `weight_bytes` is filled in later, and so are `stages` that are 0, with as many as fit.
  Shape shape;
  Splits splits;  ///< They are cut to what the workspace and the depth allow.
};

/// Each split has at least a few steps.
int most_splits(const Form& form, const Sizes& sizes);

/// The splits of every tile that fill the GPU in one wave.
Splits splits_to_fill(const Form& form, const Shape& shape, const Sizes& sizes,
                      const DeviceLimits& limits);

/// A format's kernel in one kernel set.
struct FormatKernel {
  const char* file;  ///< In gemm/kernels. It defines `gemm_hopper` or `gemm_portable`.
  Proposal (*propose)(const Form& form, const Sizes& sizes, const DeviceLimits& limits);
  int (*weight_bytes)(const Form& form, const Shape& shape);
};

constexpr int kWidenedChannels = 8;

struct Format {
  Weights weights;
  FormatKernel hopper;
  FormatKernel portable;
  /// Writes the weights of kWidenedChannels channels, from a multiple of that, as [channel, depth].
  /// It applies any scales that are packed with them, and none of those in `problem`.
  void (*widen)(const Form& form, const Problem& problem, int expert, int first_channel,
                float* rows);

  [[nodiscard]] const FormatKernel& kernel(const DeviceLimits& limits) const {
    return limits.hopper_kernels ? hopper : portable;
  }
};

const Format& format_of(Weights weights);

/// The proposal for the portable main loop, for formats whose stages are no larger than kPlain's.
Proposal propose_portable(const Form& form, const Sizes& sizes, const DeviceLimits& limits);

}  // namespace pagewarp::gemm
