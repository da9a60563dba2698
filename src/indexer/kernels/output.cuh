// What the logits kernel writes: logits, the fill around them, and what it found out about rows.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "indexer/kernels/key_stream.cuh"
#include "indexer/kernels/problem.h"

namespace pagewarp::indexer {

PW_INLINE void store_logit(const Problem& problem, u8* row, int column, float logit) {
  if constexpr (!kConfig.form.narrow) {
    float* const address = reinterpret_cast<float*>(row) + column;
    if (kConfig.may_stream() && problem.streams) {
      ptx::store_streaming(address, logit);
    } else {
      ptx::store_global(address, logit);
    }
  } else {
    const u32 pair = problem.logits_type == Element::kF16 ? ptx::pack<Element::kF16>(logit, 0)
                                                          : ptx::pack<Element::kBF16>(logit, 0);
    ptx::store_global(reinterpret_cast<u16*>(row) + column, static_cast<u16>(pair));
  }
}

PW_INLINE Span asked_of_row(const Rows& rows, int row) {
  return rows.asked(row / rows.tokens, row % rows.tokens, LoadGlobal{});
}

/// Reports the rows that were cut, and writes the notes. The whole grid calls it.
PW_INLINE void note_rows(const Problem& problem) {
  const Rows& rows = problem.rows;
  const i64 threads = i64{ptx::block_count()} * kThreads;
  for (i64 i = (i64{ptx::block_index()} * kThreads) + ptx::thread_index(); i < rows.count;
       i += threads) {
    const int row = static_cast<int>(i);
    const Span asked = asked_of_row(rows, row);
    if (rows.is_cut(asked)) report(problem, kBadKvLength);
    if (problem.notes.lengths == nullptr) continue;
    const Span span = rows.bounded(asked);
    ptx::store_global(problem.notes.origins + row,
                      kConfig.form.ragged ? span.begin : row / rows.tokens);
    ptx::store_global(problem.notes.lengths + row, span.end - span.begin);
  }
}

/// Writes -inf where a row has no key. The whole grid calls it, and each warp takes runs of a row.
PW_INLINE void fill_rows(const Problem& problem) {
  constexpr int kRun = 2048;
  const float minus_infinity = ptx::float_from_bits(0xFF800000U);
  const int runs = ceil_div(problem.columns, kRun);
  const i64 warps = i64{ptx::block_count()} * kConfig.warps();
  for (i64 i = (i64{ptx::block_index()} * kConfig.warps()) + (ptx::thread_index() >> 5);
       i < i64{problem.rows.count} * runs; i += warps) {
    const int row = static_cast<int>(i / runs);
    const int begin = static_cast<int>(i - (i64{row} * runs)) * kRun;
    const int end = lesser(begin + kRun, problem.columns);
    const Span span = problem.rows.bounded(asked_of_row(problem.rows, row));
    if (span.has(begin) && span.has(end - 1)) continue;
    u8* logits = problem.logits + (row * problem.logits_stride);
    for (int column = begin + lane_index(); column < end; column += 32) {
      if (!span.has(column)) store_logit(problem, logits, column, minus_infinity);
    }
  }
}

}  // namespace pagewarp::indexer
