// Adds the splits of a product in order, and finishes them. A thread has four channels of a token.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/sum_splits.h"
#include "gemm/kernels/terms.h"

namespace pagewarp::gemm {

constexpr int kSplitsAtOnce = 8;
constexpr bool kIntegers = kConfig.form.type == Operand::kI8;
constexpr Element kOutType = kConfig.form.out_type;

/// The bits of an int or of a float.
using Partials = Vector<u32, kSumChannels>;

PW_INLINE u32 add_bits(u32 a, u32 b) {
  return kIntegers ? a + b : ptx::bits_of(ptx::float_from_bits(a) + ptx::float_from_bits(b));
}

PW_INLINE Partials add_splits(const SumArgs& args, int thread) {
  const i64 split_stride = i64{args.problem.tokens} * args.token_threads.value;
  const Partials* source = reinterpret_cast<const Partials*>(args.partials) + thread;
  Partials sums{};
  PW_NO_UNROLL
  for (int first = 0; first < args.splits; first += kSplitsAtOnce) {
    Partials parts[kSplitsAtOnce]{};
    PW_UNROLL
    for (int i = 0; i < kSplitsAtOnce; ++i) {
      if (first + i < args.splits)
        parts[i] = ptx::load_global(source + ((first + i) * split_stride));
    }
    PW_UNROLL
    for (const Partials& part : parts) {
      PW_UNROLL
      for (int i = 0; i < kSumChannels; ++i) sums.at[i] = add_bits(sums.at[i], part.at[i]);
    }
  }
  return sums;
}

PW_KERNEL(gemm_sum_splits, kSumThreads, 1, SumArgs) {
  ptx::let_next_kernel_start();
  const Problem& problem = args.problem;
  const int thread = (ptx::block_index() * kSumThreads) + ptx::thread_index();
  const int token = args.token_threads.quotient(thread);
  const int channel = (thread - (token * args.token_threads.value)) * kSumChannels;
  if (token >= problem.tokens) return;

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

  const Partials sums = add_splits(args, thread);
  float values[kSumChannels];
  PW_UNROLL
  for (int i = 0; i < kSumChannels; ++i) {
    values[i] = kIntegers ? finish(static_cast<int>(sums.at[i]), token_terms, channel_terms[i])
                          : finish(ptx::float_from_bits(sums.at[i]), token_terms, channel_terms[i]);
  }
  u8* out = problem.out + (token * problem.out_stride) + (i64{2} * channel);
  ptx::store_global(reinterpret_cast<Stored<kOutType, kSumChannels>*>(out),
                    from_floats<kOutType>(values));
}

}  // namespace pagewarp::gemm
