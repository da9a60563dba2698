// From the sums of a warp of the portable kernel to the output, or to a split's partial sums.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/portable_stage.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/sum_bits.cuh"
#include "gemm/kernels/terms.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

/// A thread's channels are eight apart, and so are its pairs of tokens.
constexpr int kThreadChannels = 2 * kSlabs;
constexpr int kThreadTokens = kTileTokens / 4;

PW_INLINE int channel_of_thread(const Work& work, int index) {
  return work.first_channel + first_channel_of_warp() + quad_index() + (8 * index);
}

/// Counted within the tile.
PW_INLINE int token_of_thread(int index) {
  return (8 * (index / 2)) + (2 * lane_in_quad()) + (index % 2);
}

template <class Sum>
PW_INLINE Sum sum_of_thread(const Sums<Sum>& sums, int token, int channel) {
  return sums[channel / 2][(4 * (token / 2)) + (2 * (channel % 2)) + (token % 2)];
}

template <class Sum>
PW_INLINE void write_partials(const RunArgs& args, const Work& work, const Sums<Sum>& sums) {
  PW_UNROLL
  for (int t = 0; t < kThreadTokens; ++t) {
    if (token_of_thread(t) >= work.tokens.count) break;
    u32* row = args.partial_row(work.part, token_of_thread(t), kTileChannels);
    PW_UNROLL
    for (int c = 0; c < kThreadChannels; ++c) {
      const int channel = channel_of_thread(work, c);
      if (channel >= args.problem.channels) continue;
      ptx::store_global(row + (channel - work.first_channel),
                        bits_of_sum(sum_of_thread(sums, t, c)));
    }
  }
}

template <class Sum>
PW_INLINE void write_outputs(const Problem& problem, const Work& work, const Sums<Sum>& sums) {
  constexpr Element kOutType = kConfig.form.out_type;
  ChannelTerms channel_terms[kThreadChannels];
  PW_UNROLL
  for (int c = 0; c < kThreadChannels; ++c) {
    const int channel = lesser(channel_of_thread(work, c), problem.channels - 1);
    channel_terms[c] =
        ChannelTerms::of(problem, work.tokens.expert, channel, LoadGlobal{}, [](u16 bits) {
          float values[2];
          unpack_pair<kOutType>(bits, values);
          return values[0];
        });
  }
  // All loads come first, as none can pass a store.
  TokenTerms token_terms[kThreadTokens];
  PW_UNROLL
  for (int t = 0; t < kThreadTokens; ++t) {
    const int token = work.tokens.first + lesser(token_of_thread(t), work.tokens.count - 1);
    token_terms[t] = TokenTerms::of(problem, token, LoadGlobal{});
  }
  PW_UNROLL
  for (int t = 0; t < kThreadTokens; ++t) {
    if (token_of_thread(t) >= work.tokens.count) break;
    auto* row = reinterpret_cast<u16*>(
        problem.out + ((work.tokens.first + token_of_thread(t)) * problem.out_stride));
    PW_UNROLL
    for (int c = 0; c < kThreadChannels; ++c) {
      const int channel = channel_of_thread(work, c);
      const float value = finish(sum_of_thread(sums, t, c), token_terms[t], channel_terms[c]);
      if (channel < problem.channels) {
        ptx::store_global(row + channel, static_cast<u16>(ptx::pack<kOutType>(value, 0)));
      }
    }
  }
}

}  // namespace pagewarp::gemm
