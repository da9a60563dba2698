// Adds the splits of a product in order, and finishes them. A thread has four channels of a token.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/sum_bits.cuh"
#include "gemm/kernels/sum_splits.h"
#include "gemm/kernels/terms.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

constexpr int kSplitsAtOnce = 8;
constexpr Element kOutType = kConfig.form.out_type;

using Sum = SumType<kConfig.form.type == Operand::kI8>::Type;
using Partials = Vector<u32, kSumChannels>;

PW_INLINE void add_splits(const u32* source, int stride, int splits, Sum (&sums)[kSumChannels]) {
  PW_NO_UNROLL
  for (int first = 0; first < splits; first += kSplitsAtOnce) {
    Partials parts[kSplitsAtOnce]{};
    PW_UNROLL
    for (int i = 0; i < kSplitsAtOnce; ++i) {
      const u32* part = source + ((first + i) * stride);
      if (first + i < splits) parts[i] = ptx::load_global(reinterpret_cast<const Partials*>(part));
    }
    PW_UNROLL
    for (const Partials& part : parts) {
      PW_UNROLL
      for (int i = 0; i < kSumChannels; ++i) add_bits(sums[i], part.at[i]);
    }
  }
}

PW_KERNEL(gemm_sum_splits, kSumThreads, 1, SumArgs) {
  ptx::let_next_kernel_start();
  const Problem& problem = args.run.problem;
  const Division& division = args.run.division;
  const int thread = (ptx::block_index() * kSumThreads) + ptx::thread_index();
  const int row = args.token_threads.quotient(thread);
  const int block_tile = args.tile_tokens.quotient(row);
  const int tile = block_tile >> (args.shape.cluster - 1);
  if (tile >= division.split_tiles()) return;

  const Work work = division.work({{}, args.shape}, problem,
                                  division.whole_tiles + (tile * division.splits.value),
                                  block_tile & (args.shape.cluster - 1), LoadGlobal{});
  const int tile_token = row - (block_tile * division.tile_tokens);
  const int tile_channel = (thread - (row * args.token_threads.value)) * kSumChannels;
  const int token = work.tokens.first + tile_token;
  const int channel = work.first_channel + tile_channel;
  if (tile_token >= work.tokens.count || channel >= problem.channels) return;

  // The product's kernel lets this one start only after its own wait, so the terms are ready.
  const TokenTerms token_terms = TokenTerms::of(problem, token, LoadGlobal{});
  ChannelTerms channel_terms[kSumChannels];
  PW_UNROLL
  for (int i = 0; i < kSumChannels; ++i) {
    channel_terms[i] = ChannelTerms::of(problem, 0, channel + i, LoadGlobal{}, [](u16 bits) {
      float values[2];
      unpack_pair<kOutType>(bits, values);
      return values[0];
    });
  }
  ptx::wait_for_previous_kernel();

  const int width = args.token_threads.value * kSumChannels;
  Sum sums[kSumChannels]{};
  add_splits(args.run.partial_row(work.part, tile_token, width) + tile_channel,
             args.shape.cluster * division.tile_tokens * width, division.splits.value, sums);
  float values[kSumChannels];
  PW_UNROLL
  for (int i = 0; i < kSumChannels; ++i) values[i] = finish(sums[i], token_terms, channel_terms[i]);
  u8* out = problem.out + (token * problem.out_stride) + (i64{2} * channel);
  ptx::store_global(reinterpret_cast<Stored<kOutType, kSumChannels>*>(out),
                    from_floats<kOutType>(values));
}

}  // namespace pagewarp::gemm
