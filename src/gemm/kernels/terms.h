// From a product's sum to its output. Every back end uses this.
#pragma once

#include "device/types.h"
#include "gemm/kernels/problem.h"

namespace pagewarp::gemm {

template <class T, class Load>
constexpr T entry_or(T missing, const Strided<T>& array, int expert, int index, Load load) {
  return array.data == nullptr ? missing : load(array.at(expert, index));
}

struct alignas(8) TokenTerms {
  float scale;
  int zero;

  template <class Load>
  static constexpr TokenTerms of(const Problem& problem, int token, Load load) {
    return {entry_or(1.0F, problem.token_scales, 0, token, load),
            entry_or(1, problem.token_zeros, 0, token, load)};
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
    return {entry_or(1.0F, problem.channel_scales, expert, channel, load),
            widen(entry_or(u16{0}, problem.bias, expert, channel, load)),
            entry_or(0, problem.channel_sums, expert, channel, load)};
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
