// From a product's sum to its output. Every back end uses this.
#pragma once

#include "device/types.h"
#include "gemm/kernels/problem.h"

namespace pagewarp::gemm {

struct alignas(8) TokenTerms {
  float scale;
  int zero;

  template <class Load>
  static constexpr TokenTerms of(const Problem& problem, int token, Load load) {
    return {problem.token_scales.data == nullptr ? 1.0F : load(problem.token_scales.at(0, token)),
            problem.token_zeros.data == nullptr ? 1 : load(problem.token_zeros.at(0, token))};
  }
};

struct ChannelTerms {
  float scale;
  float bias;
  int sum;

  /// `widen` turns the bits of a bias into a float.
  template <class Load, class Widen>
  static constexpr ChannelTerms of(const Problem& problem, int expert, int channel, Load load,
                                   Widen widen) {
    const auto entry = [&](const auto& array, auto otherwise) {
      return array.data == nullptr ? otherwise : load(array.at(expert, channel));
    };
    return {entry(problem.channel_scales, 1.0F), widen(entry(problem.bias, u16{0})),
            entry(problem.channel_sums, 0)};
  }
};

constexpr float finish(float sum, TokenTerms token, ChannelTerms channel) {
  return (sum * token.scale * channel.scale) + channel.bias;
}

/// The correction wraps, so it is exact whenever the corrected sum fits an int.
constexpr float finish(int sum, TokenTerms token, ChannelTerms channel) {
  const u32 correction = static_cast<u32>(token.zero) * static_cast<u32>(channel.sum);
  return finish(static_cast<float>(static_cast<int>(static_cast<u32>(sum) - correction)), token,
                channel);
}

}  // namespace pagewarp::gemm
