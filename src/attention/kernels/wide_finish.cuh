// How a warp ends its rows of a wide task. If the task is split, each warp merges its own rows.
//
// A slot holds fragments as they lie in registers, four floats of each lane after four floats of
// each lane, so every access is whole cache lines. The rows' totals come last.
#pragma once

#include "attention/kernels/config.h"
#include "attention/kernels/fragment.cuh"
#include "attention/kernels/merge.cuh"
#include "attention/kernels/output.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

using Quad = Vector<float, 4>;
constexpr int kSumQuads = kSumCount / 4;
static_assert((kSumQuads + 1) * 32 * 4 == 16 * partial_row_floats(kValueDim));

/// This lane's first four floats of a fragment in a piece's slot.
PW_INLINE Quad* partial_of(const RunArgs& args, const Task& task, int piece,
                           const Fragment& fragment) {
  float* rows = slot_of(args, task, piece) + (fragment.first_row * partial_row_floats(kValueDim));
  return reinterpret_cast<Quad*>(rows) + lane_index();
}

PW_INLINE void store_partial(Quad* partial, const Fragment& fragment, const RowTotal (&totals)[2]) {
  const float (&sums)[kSumCount] = fragment.sums;
  PW_UNROLL
  for (int i = 0; i < kSumCount; i += 4) {
    ptx::store_global(partial + (8 * i), Quad{{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]}});
  }
  ptx::store_global(partial + (32 * kSumQuads),
                    Quad{{totals[0].reference, totals[0].sum, totals[1].reference, totals[1].sum}});
}

/// Replaces the fragment's totals, and its sums from number `kFirst` on, by those of all pieces.
/// As many loads as the registers hold are in flight together, from two pieces at a time.
template <int kFirst = 0>
PW_INLINE void merge_pieces(const RunArgs& args, const Task& task, Fragment& fragment,
                            RowTotal (&totals)[2]) {
  constexpr int kEnd = lesser(kFirst + (kSumCount * kConfig.fragments <= 64 ? 64 : 32), kSumCount);
  totals[0] = totals[1] = {minus_infinity(), 0};
  PW_UNROLL
  for (int i = kFirst; i < kEnd; ++i) fragment.sums[i] = 0;

  PW_NO_UNROLL
  for (int piece = 0; piece < task.pieces; piece += 2) {
    RowTotal parts[2][2];
    Quad sums[2][kSumQuads];
    PW_UNROLL
    for (int j = 0; j < 2; ++j) {
      const Quad* partial = partial_of(args, task, lesser(piece + j, task.pieces - 1), fragment);
      const Quad both = ptx::load_global_fresh(partial + (32 * kSumQuads));
      parts[0][j] = {both.at[0], both.at[1]};
      parts[1][j] = {both.at[2], both.at[3]};
      PW_UNROLL
      for (int i = kFirst; i < kEnd; i += 4)
        sums[j][i / 4] = ptx::load_global_fresh(partial + (8 * i));
    }
    const int count = task.pieces - piece;
    const MergeFactors<2> factors[2] = {{totals[0], parts[0], count}, {totals[1], parts[1], count}};
    PW_UNROLL
    for (int i = kFirst; i < kEnd; ++i) {
      fragment.sums[i] = factors[half_of(i)].add(fragment.sums[i],
                                                 [&](int j) { return sums[j][i / 4].at[i % 4]; });
    }
  }
  if constexpr (kEnd < kSumCount) merge_pieces<kEnd>(args, task, fragment, totals);
}

PW_INLINE void finish_wide(const RunArgs& args, const Task& task, Fragment& fragment) {
  if (fragment.first_row >= task.rows) return;
  RowTotal totals[2] = {fragment.total(0), fragment.total(1)};
  if (task.pieces > 1) {
    store_partial(partial_of(args, task, task.piece, fragment), fragment, totals);
    ptx::sync_warp();
    if (!ptx::any_lane(lane_index() == 0 && arrives_last(args, task, fragment.first_row / 16)))
      return;
    ptx::sync_warp();
    merge_pieces(args, task, fragment, totals);
  }
  write_fragment(args, task, task.first_head, fragment, totals);
}

}  // namespace pagewarp::attn
