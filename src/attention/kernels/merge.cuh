// Merging the partial results of rows whose keys were split.
//
// Each piece stores its rows in its slot and counts its arrival. The last to arrive merges all of
// them, in the order of the pieces, so nobody waits and the bits do not depend on timing.
#pragma once

#include "attention/kernels/config.h"
#include "attention/kernels/fragment.cuh"
#include "attention/kernels/output.cuh"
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

  PW_INLINE void merge(const Span& other, float scale) {
    const float reference = ptx::max(total.at[0], other.total.at[0]);
    const float mine = weight_factor(total.at[0], reference, scale);
    const float theirs = weight_factor(other.total.at[0], reference, scale);
    total = {{reference, ptx::fma(total.at[1], mine, other.total.at[1] * theirs)}};
    PW_UNROLL
    for (int i = 0; i < 4; ++i) sums.at[i] = ptx::fma(sums.at[i], mine, other.sums.at[i] * theirs);
  }
};

/// The whole warp calls `store(offset in floats, pair)` for the rows of a fragment that exist.
template <class Store>
PW_INLINE void store_partial(const Task& task, const Fragment& fragment, Store store) {
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    const RowTotal total = fragment.softmax.total(half);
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
      Span loaded[kPieces][kSpans];
      PW_UNROLL
      for (int i = 0; i < kPieces * kSpans; ++i) {
        // Past either end, a span is loaded again and not used, which keeps the loads in one run.
        const int span = lesser(first + ((i % kSpans) * stride), end - 1);
        const float* row = slot_of(args, task, lesser(piece + (i / kSpans), task.pieces - 1)) +
                           (span / kSpansPerRow * kPartialRowFloats);
        loaded[i / kSpans][i % kSpans] = {
            ptx::load_global_fresh(reinterpret_cast<const Vector<float, 2>*>(row + kValueDim)),
            ptx::load_global_fresh(reinterpret_cast<const Vector<float, 4>*>(row) +
                                   (span % kSpansPerRow))};
      }
      PW_UNROLL
      for (int i = 0; i < kPieces * kSpans; ++i) {
        if (piece + (i / kSpans) >= task.pieces) break;
        merged[i % kSpans].merge(loaded[i / kSpans][i % kSpans], args.scale_log2);
      }
    }

    PW_UNROLL
    for (int i = 0; i < kSpans; ++i) {
      const int span = first + (i * stride);
      if (span >= end) break;
      write_columns(args, place_of(span / kSpansPerRow), span % kSpansPerRow * 4,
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
  constexpr int kSpans = kThreads > 384 ? 4 : 8;  // As many as the registers hold.
  merge_slots<kSpans, 2>(
      args, task, (first_row * kSpansPerRow) + lane_index(), 32, end_row * kSpansPerRow,
      [&](int row) { return task.place_of(args.problem, task.first_head, row); });
}

}  // namespace pagewarp::attn
