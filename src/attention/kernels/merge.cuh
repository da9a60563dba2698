// Merging the partial results of rows whose keys were split.
//
// Each piece stores its rows in its slot and counts its arrival. The last to arrive merges all of
// them, in the order of the pieces, so nobody waits and the bits do not depend on timing.
#pragma once

#include "attention/kernels/config.h"
#include "attention/kernels/fragment.cuh"
#include "attention/kernels/output.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

constexpr int kPartialRowFloats = partial_row_floats(kValueDim);

/// Merging works on spans of four columns.
constexpr int kSpansPerRow = kValueDim / 4;

struct Span {
  Vector<float, 2> total;  ///< The row's RowTotal.
  Vector<float, 4> sums;

  static PW_INLINE Span empty() { return {{{minus_infinity(), 0}}, {}}; }

  [[nodiscard]] PW_INLINE RowTotal row_total() const { return {total.at[0], total.at[1]}; }

  /// Takes in the first `count` of `others`. It has no branch, so their arithmetic overlaps.
  template <int kMost>
  PW_INLINE void merge(const Span (&others)[kMost], int count) {
    float references[kMost];
    float top = total.at[0];
    PW_UNROLL
    for (int i = 0; i < kMost; ++i) {
      references[i] = i < count ? others[i].total.at[0] : minus_infinity();
      top = ptx::max(top, references[i]);
    }
    const float base = top == minus_infinity() ? 0.0F : top;
    const float kept = ptx::exp2(total.at[0] - base);
    total = {{top, total.at[1] * kept}};
    PW_UNROLL
    for (float& sum : sums.at) sum *= kept;
    PW_UNROLL
    for (int i = 0; i < kMost; ++i) {
      const float factor = ptx::exp2(references[i] - base);
      total.at[1] = ptx::fma(others[i].total.at[1], factor, total.at[1]);
      PW_UNROLL
      for (int j = 0; j < 4; ++j) sums.at[j] = ptx::fma(others[i].sums.at[j], factor, sums.at[j]);
    }
  }
};

/// The whole warp calls `store(offset in floats, pair)` for the rows of a fragment that exist.
template <class Store>
PW_INLINE void store_partial(const Task& task, const Fragment& fragment, Store store) {
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    const RowTotal total = fragment.total(half);
    if (fragment.row(half) >= task.rows) continue;
    const int row = fragment.row(half) * kPartialRowFloats;
    PW_UNROLL
    for (int i = 2 * half; i < kValueDim / 2; i += 4) {
      store(row + column_of(i) + (2 * lane_in_quad()),
            Vector<float, 2>{{fragment.sums[i], fragment.sums[i + 1]}});
    }
    if (lane_in_quad() == 0) store(row + kValueDim, Vector<float, 2>{{total.reference, total.sum}});
  }
}

PW_INLINE float* slot_of(const RunArgs& args, const Task& task, int piece) {
  return args.lists.partials + (i64{task.first_slot + piece} * args.lists.slot_floats);
}

/// Counts this piece's arrival, after its stores and a barrier. True if it was the last.
PW_INLINE bool arrives_last(const RunArgs& args, const Task& task, int counter) {
  u32* address = args.lists.counters + (task.first_slot * kCountersPerSlot) + counter;
  const auto last = static_cast<u32>(task.pieces - 1);
  return ptx::count_arrival(address, last) == last;
}

/// Merges spans `first`, `first + stride`, ... below `end` of all the task's slots, and writes them
/// to `place_of(row)`. Loads for `kSpans` spans of `kPieces` pieces are in flight together.
template <int kSpans, int kPieces, class PlaceOf>
PW_INLINE void merge_slots(const RunArgs& args, const Task& task, int first, int stride, int end,
                           PlaceOf place_of) {
  PW_NO_UNROLL
  for (; first < end; first += kSpans * stride) {
    Span merged[kSpans];
    PW_UNROLL
    for (Span& span : merged) span = Span::empty();

    PW_NO_UNROLL
    for (int piece = 0; piece < task.pieces; piece += kPieces) {
      const int count = task.pieces - piece;
      const float* slot = slot_of(args, task, piece);
      Span loaded[kSpans][kPieces];
      PW_UNROLL
      for (int i = 0; i < kSpans; ++i) {
        // Past either end, a span is loaded again and not used, which keeps the loads in one run.
        const auto span = static_cast<u32>(lesser(first + (i * stride), end - 1));
        const float* row = slot + (span / kSpansPerRow * kPartialRowFloats);
        const auto* total = reinterpret_cast<const Vector<float, 2>*>(row + kValueDim);
        const auto* sums = reinterpret_cast<const Vector<float, 4>*>(row) + (span % kSpansPerRow);
        PW_UNROLL
        for (int j = 0; j < kPieces; ++j) {
          const int floats = lesser(j, count - 1) * args.lists.slot_floats;
          loaded[i][j] = {ptx::load_global_fresh(total + (floats >> 1)),
                          ptx::load_global_fresh(sums + (floats >> 2))};
        }
      }
      PW_UNROLL
      for (int i = 0; i < kSpans; ++i) merged[i].merge(loaded[i], count);
    }

    PW_UNROLL
    for (int i = 0; i < kSpans; ++i) {
      const int span = first + (i * stride);
      if (span >= end) break;
      write_columns(args, task, place_of(span / kSpansPerRow), span % kSpansPerRow * 4,
                    merged[i].row_total(), merged[i].sums);
    }
  }
}

/// The whole warp ends its fragments of a wide task. Each warp merges its own rows.
template <int kFragments>
PW_INLINE void finish_wide(const RunArgs& args, const Task& task,
                           const Fragment (&fragments)[kFragments]) {
  const int first_row = fragments[0].first_row;
  if (first_row >= task.rows) return;
  if (task.pieces == 1) {
    PW_UNROLL
    for (const Fragment& fragment : fragments) {
      write_fragment(args, task, task.first_head, fragment);
    }
    return;
  }

  float* slot = slot_of(args, task, task.piece);
  PW_UNROLL
  for (const Fragment& fragment : fragments) {
    store_partial(task, fragment, [&](int offset, Vector<float, 2> pair) {
      ptx::store_global(reinterpret_cast<Vector<float, 2>*>(slot + offset), pair);
    });
  }
  ptx::sync_warp();
  if (!ptx::any_lane(lane_index() == 0 && arrives_last(args, task, first_row / 16))) return;
  ptx::sync_warp();
  const int end_row = lesser(first_row + (16 * kFragments), task.rows);
  constexpr int kPieces = kThreads > 384 ? 2 : 4;  // As many as the registers hold.
  merge_slots<4, kPieces>(
      args, task, (first_row * kSpansPerRow) + lane_index(), 32, end_row * kSpansPerRow,
      [&](int row) { return task.place_of(args.problem, task.first_head, row); });
}

}  // namespace pagewarp::attn
