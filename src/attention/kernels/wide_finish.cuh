// How a warp ends its rows of a wide task. If the task is split, each warp merges its own rows,
// unless the narrow kernel does.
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

/// This lane's first four floats of a fragment in a slot.
PW_INLINE Quad* partial_of(const RunArgs& args, int slot, const Fragment& fragment) {
  float* rows = slot_of(args, slot) + (fragment.first_row * partial_row_floats(kValueDim));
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

/// Replaces the fragment's totals, and its sums from number `kFirst` on, by those of `count` slots.
/// They are taken in one by one, so merging some of the first beforehand gives the same bits.
/// As many loads as the registers hold are in flight together, from two slots at a time.
template <int kFirst = 0>
PW_INLINE void merge_slots(const RunArgs& args, int first_slot, int count, Fragment& fragment,
                           RowTotal (&totals)[2]) {
  constexpr int kEnd = lesser(kFirst + (kSumCount * kConfig.fragments <= 64 ? 64 : 32), kSumCount);
  totals[0] = totals[1] = {minus_infinity(), 0};
  PW_UNROLL
  for (int i = kFirst; i < kEnd; ++i) fragment.sums[i] = 0;

  PW_NO_UNROLL
  for (int done = 0; done < count; done += 2) {
    Quad both_totals[2];
    Quad sums[2][kSumQuads];
    PW_UNROLL
    for (int j = 0; j < 2; ++j) {
      const Quad* partial = partial_of(args, first_slot + lesser(done + j, count - 1), fragment);
      both_totals[j] = ptx::load_global_fresh(partial + (32 * kSumQuads));
      PW_UNROLL
      for (int i = kFirst; i < kEnd; i += 4)
        sums[j][i / 4] = ptx::load_global_fresh(partial + (8 * i));
    }
    PW_UNROLL
    for (int j = 0; j < 2; ++j) {
      const float (&at)[4] = both_totals[j].at;
      const MergeFactors<1> factors[2] = {{totals[0], {{at[0], at[1]}}, count - done - j},
                                          {totals[1], {{at[2], at[3]}}, count - done - j}};
      PW_UNROLL
      for (int i = kFirst; i < kEnd; ++i) {
        fragment.sums[i] = factors[half_of(i)].add(fragment.sums[i],
                                                   [&](int) { return sums[j][i / 4].at[i % 4]; });
      }
    }
  }
  if constexpr (kEnd < kSumCount) merge_slots<kEnd>(args, first_slot, count, fragment, totals);
}

PW_INLINE void finish_wide(const RunArgs& args, const Task& task, Fragment& fragment) {
  if (fragment.first_row >= task.rows) return;
  RowTotal totals[2] = {fragment.total(0), fragment.total(1)};
  if (task.pieces > 1) {
    // A block that has all of an item's segments keeps those so far in one slot, and the newest in
    // the next. Each lane then reads only what it has written.
    const bool alone = kConfig.segmented && !task.shares_slots;
    const int first_slot =
        alone ? args.lists.first_block_slot + (2 * ptx::block_index()) : task.first_slot;
    const int slot = first_slot + (alone ? lesser(task.piece, 1) : task.piece);
    store_partial(partial_of(args, slot, fragment), fragment, totals);
    ptx::sync_warp();
    if (alone ? task.piece == 0
              : !ptx::any_lane(lane_index() == 0 &&
                               arrives_last(args, task, fragment.first_row / 16)))
      return;
    ptx::sync_warp();
    merge_slots(args, first_slot, alone ? 2 : task.pieces, fragment, totals);
    if (alone && !task.ends_item) {
      store_partial(partial_of(args, first_slot, fragment), fragment, totals);
      return;
    }
  }
  write_fragment(args, task, task.first_head, fragment, totals);
}

}  // namespace pagewarp::attn
