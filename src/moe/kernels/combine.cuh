// The weighted sum of each token's rows. A thread has one span, and lane p fetches pick p.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/span.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "moe/kernels/problem.h"

namespace pagewarp::moe {

constexpr int kBatch = 8;

using RowSpan = StoredSpan<kConfig.type>;

/// Adds the rows of kBatch picks. One that has no row adds 0 times 0, whatever its weight.
PW_INLINE void add_picks(const Combine& combine, int first_pick, int own_row, float own_weight,
                         int column, SpanFloats& sums) {
  RowSpan spans[kBatch];
  PW_UNROLL
  for (int i = 0; i < kBatch; ++i) {
    const int row = ptx::shuffle(own_row, first_pick + i);
    spans[i] = RowSpan::load(combine.rows + (i64{greater(row, 0)} * 2 * combine.width), column,
                             row < 0 ? 0 : combine.width);
  }
  PW_UNROLL
  for (int i = 0; i < kBatch; ++i) {
    const float weight = ptx::shuffle(own_weight, first_pick + i);
    SpanFloats values;
    spans[i].widen(values);
    PW_UNROLL
    for (int j = 0; j < kSpanColumns; ++j) sums[j] = ptx::fma(weight, values[j], sums[j]);
  }
}

PW_KERNEL(moe_combine, kCombineThreads, 1, CombineArgs) {
  ptx::let_next_kernel_start();
  const Combine& combine = args.combine;
  const int token = args.token_blocks.quotient(ptx::block_index());
  const int part = ptx::block_index() - (token * args.token_blocks.value);
  const int column = ((part * kCombineThreads) + ptx::thread_index()) * kSpanColumns;
  const int pair = (token * combine.token_picks) + lesser(lane_index(), combine.token_picks - 1);
  ptx::wait_for_previous_kernel();

  const int row = ptx::load_global(combine.pair_rows + pair);
  const float weight = ptx::load_global(combine.weights + pair);
  const bool has_row = lane_index() < combine.token_picks && row >= 0;
  SpanFloats sums = {};
  PW_NO_UNROLL
  for (int pick = 0; pick < combine.token_picks; pick += kBatch) {
    add_picks(combine, pick, has_row ? row : kSkipped, has_row ? weight : 0, column, sums);
  }
  RowSpan::rounded(sums).store(combine.out + (token * combine.out_stride), column, combine.width);
}

}  // namespace pagewarp::moe
