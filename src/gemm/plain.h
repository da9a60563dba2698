// The formats whose weights are rows of the activations' type: kPlain and kBlockScaled.
#pragma once

#include "gemm/formats.h"

namespace pagewarp::gemm {

constexpr bool is_plain(Weights weights) {
  return weights == Weights::kPlain || weights == Weights::kBlockScaled;
}

/// A tile of weights, then any scales: for each panel, the tokens' and four of blocks of channels.
constexpr int plain_weight_bytes(const Form& form, const Shape& shape) {
  const int scale_bytes = round_up(4 * shape.panels * (shape.tile_tokens() + 4), 1024);
  return (shape.tile_channels() * shape.panels * 128) +
         (form.weights == Weights::kBlockScaled ? scale_bytes : 0);
}

Proposal propose_plain_hopper(const Form& form, const Sizes& sizes, const DeviceLimits& limits);

void widen_plain(const Form& form, const Problem& problem, int expert, int first_channel,
                 float* rows);

}  // namespace pagewarp::gemm
