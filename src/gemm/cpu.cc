// Both operands are widened to float. Each kScaleBlock of the depth is summed in float, which is
// exact for INT8, and the blocks are summed in double.
#include "gemm/cpu.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <vector>

#include "core/float_formats.h"
#include "core/host_memory.h"
#include "core/threads.h"
#include "gemm/formats.h"
#include "gemm/kernels/terms.h"
#include "gemm/plain.h"

namespace pagewarp::gemm {
namespace {

constexpr int kTaskChannels = 64;
constexpr int kLanes = 4;

using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));
template <class T>
using PerChannel = std::array<T, kWidenedChannels>;

void widen_operands(Operand type, const u8* from, int count, float* to) {
  if (type == Operand::kI8) {
    std::copy_n(reinterpret_cast<const signed char*>(from), count, to);
  } else {
    widen_row(element_of(type), from, count, to);
  }
}

Lanes lanes_at(const float* values) {
  Lanes lanes;
  std::memcpy(&lanes, values, sizeof(lanes));
  return lanes;
}

/// Of `count` elements of a token with those of each channel, whose rows are `depth` apart.
PerChannel<float> dot_products(const float* token, const float* weights, i64 depth, int count) {
  PerChannel<Lanes> sums{};
  for (int k = 0; k < count; k += kLanes) {
    const Lanes values = lanes_at(token + k);
#pragma GCC unroll 8
    for (int i = 0; i < kWidenedChannels; ++i)
      sums[i] += values * lanes_at(weights + (i * depth) + k);
  }
  PerChannel<float> products;
  std::ranges::transform(sums, products.begin(),
                         [](Lanes sum) { return (sum[0] + sum[1]) + (sum[2] + sum[3]); });
  return products;
}

/// One token against kWidenedChannels channels.
struct Strip {
  const Form& form;
  const Problem& problem;
  int expert;
  int token;
  int first_channel;

  [[nodiscard]] double block_scale(int block) const {
    if (form.weights != Weights::kBlockScaled) return 1;
    return double{*problem.token_block_scales.at(0, token, block)} *
           *problem.channel_block_scales.at(expert, first_channel / kScaleBlock, block);
  }

  [[nodiscard]] PerChannel<double> multiply(const float* values, const float* weights) const {
    PerChannel<double> sums{};
    for (int k = 0; k < problem.depth; k += kScaleBlock) {
      const PerChannel<float> products = dot_products(values + k, weights + k, problem.depth,
                                                      lesser(kScaleBlock, problem.depth - k));
      const double scale = block_scale(k / kScaleBlock);
      for (int i = 0; i < kWidenedChannels; ++i) sums[i] += scale * products[i];
    }
    return sums;
  }

  void store(const PerChannel<double>& sums) const {
    const auto widen_bias = form.out_type == Element::kF16 ? float_from_code<Element::kF16>
                                                           : float_from_code<Element::kBF16>;
    const TokenTerms terms = TokenTerms::of(problem, token, kLoad);
    PerChannel<float> values;
    for (int i = 0; i < kWidenedChannels; ++i) {
      const auto channel = ChannelTerms::of(problem, expert, first_channel + i, kLoad, widen_bias);
      values[i] = form.type == Operand::kI8 ? finish(static_cast<int>(sums[i]), terms, channel)
                                            : finish(static_cast<float>(sums[i]), terms, channel);
    }
    narrow_row(form.out_type, values.data(), kWidenedChannels,
               problem.out + (token * problem.out_stride) + (i64{2} * first_channel));
  }
};

void run_task(const Form& form, const Problem& problem, TokenTile tile, int first_channel) {
  const i64 depth = problem.depth;
  std::vector<float> tokens(tile.count * depth);
  std::vector<float> weights(kWidenedChannels * depth);
  for (int i = 0; i < tile.count; ++i) {
    widen_operands(form.type, problem.activations + ((tile.first + i) * problem.token_stride),
                   problem.depth, &tokens[i * depth]);
  }
  const int end = lesser(first_channel + kTaskChannels, problem.channels);
  for (int channel = first_channel; channel < end; channel += kWidenedChannels) {
    format_of(form.weights).widen(form, problem, tile.expert, channel, weights.data());
    for (int i = 0; i < tile.count; ++i) {
      const Strip strip{form, problem, tile.expert, tile.first + i, channel};
      strip.store(strip.multiply(&tokens[i * depth], weights.data()));
    }
  }
}

}  // namespace

void widen_plain(const Form& form, const Problem& problem, int expert, int first_channel,
                 float* rows) {
  const u8* matrix = problem.weights + (expert * problem.expert_stride);
  for (i64 i = 0; i < kWidenedChannels; ++i) {
    widen_operands(form.type, matrix + ((first_channel + i) * problem.channel_stride),
                   problem.depth, rows + (i * problem.depth));
  }
}

void run_on_cpu(const Form& form, const Problem& problem) {
  const i64 tiles =
      form.grouped ? *problem.token_tile_count : ceil_div(problem.tokens, kCpuTileTokens);
  parallel_for(tiles * ceil_div(problem.channels, kTaskChannels), [&](i64 task) {
    const auto index = static_cast<int>(task % tiles);
    const int first = index * kCpuTileTokens;
    const TokenTile tile =
        form.grouped ? problem.token_tiles[index]
                     : TokenTile{0, first, lesser(problem.tokens - first, kCpuTileTokens), 0};
    run_task(form, problem, tile, static_cast<int>(task / tiles) * kTaskChannels);
  });
}

}  // namespace pagewarp::gemm
