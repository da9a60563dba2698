// Spans: four columns of a narrow task's row, which one thread merges.
//
// Warps leave their parts of a row in their idle rings, and pieces theirs in slots, both as the
// row's sums followed by its total.
#pragma once

#include "attention/kernels/config.h"
#include "attention/kernels/merge.cuh"
#include "attention/kernels/narrow_stream.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/softmax.cuh"
#include "device/types.h"

namespace pagewarp::attn {

constexpr int kPartialRowFloats = partial_row_floats(kValueDim);
constexpr int kSpansPerRow = kValueDim / 4;
static_assert(kNarrowRows * kPartialRowFloats * 4 <= kWarpBytes);

/// Spans are counted through all the rows of one head before the next.
PW_INLINE int count_spans(const Task& task) {
  return (task.rows << task.head_shift) * kSpansPerRow;
}

struct SpanPlace {
  int index;
  int column;
  int in_slot;              ///< The floats before its row.
  ptx::SharedAddress part;  ///< Its row, in the first of the warps that share its head.
  RowPlace row;

  static PW_INLINE SpanPlace of(const Problem& problem, const Task& task, int index) {
    const auto row = static_cast<int>(static_cast<u32>(index) / kSpansPerRow);
    // For such small numbers, a division is quickest in floating point.
    const auto head = static_cast<int>((static_cast<float>(row) + 0.5F) *
                                       ptx::reciprocal(static_cast<float>(task.rows)));
    const int row_in_head = row - (head * task.rows);
    return {.index = index,
            .column = 4 * (index - (row * kSpansPerRow)),
            .in_slot = row * kPartialRowFloats,
            .part = memory_of_warp(head) + (row_in_head * kPartialRowFloats * 4),
            .row = task.place_of(problem, task.first_head + head, row_in_head)};
  }
};

struct Span {
  Vector<float, 2> total;
  Vector<float, 4> sums;

  [[nodiscard]] PW_INLINE RowTotal row_total() const { return {total.at[0], total.at[1]}; }

  /// Merges the first `count` of `parts`.
  template <int kMost>
  static PW_INLINE Span of(const Span (&parts)[kMost], int count) {
    RowTotal totals[kMost - 1];
    PW_UNROLL
    for (int i = 1; i < kMost; ++i) totals[i - 1] = parts[i].row_total();
    RowTotal total = parts[0].row_total();
    const MergeFactors<kMost - 1> factors(total, totals, count - 1);
    Span merged{{{total.reference, total.sum}}, {}};
    PW_UNROLL
    for (int j = 0; j < 4; ++j) {
      merged.sums.at[j] =
          factors.add(parts[0].sums.at[j], [&](int i) { return parts[i + 1].sums.at[j]; });
    }
    return merged;
  }

  /// Merges the parts of the `kSharers` warps that have the span's head.
  template <int kSharers = kMathWarps>
  static PW_INLINE Span of_warps(const SpanPlace& place, int sharers) {
    if constexpr (kSharers > 1) {
      if (sharers < kSharers) return of_warps<kSharers / 2>(place, sharers);
    }
    Span parts[kSharers];
    PW_UNROLL
    for (int i = 0; i < kSharers; ++i) {
      const ptx::SharedAddress row = place.part + (i * (kMathWarps / kSharers) * kWarpBytes);
      parts[i] = {ptx::load_shared<Vector<float, 2>>(row + (4 * kValueDim)),
                  ptx::load_shared<Vector<float, 4>>(row + (4 * place.column))};
    }
    if constexpr (kSharers > 1) return of(parts, kSharers);
    return parts[0];
  }

  /// Starts loading `kMost` adjacent slots. Past the first `count`, the last is loaded again, which
  /// keeps the loads in one run.
  template <int kMost>
  static PW_INLINE void load(const RunArgs& args, const SpanPlace& place, int slot, int count,
                             Span (&parts)[kMost]) {
    const float* total = ptx::settled(slot_of(args, slot) + place.in_slot + kValueDim);
    const float* sums = ptx::settled(slot_of(args, slot) + place.in_slot + place.column);
    PW_UNROLL
    for (int i = 0; i < kMost; ++i) {
      const u32 offset = lesser(i, count - 1) * args.lists.slot_floats;
      parts[i] = {ptx::load_global_fresh(reinterpret_cast<const Vector<float, 2>*>(total + offset)),
                  ptx::load_global_fresh(reinterpret_cast<const Vector<float, 4>*>(sums + offset))};
    }
  }

  /// Merges `count` slots, at most `kMost`.
  template <int kMost>
  static PW_INLINE Span of_slots(const RunArgs& args, const SpanPlace& place, int slot, int count) {
    Span parts[kMost];
    load(args, place, slot, count, parts);
    return of(parts, count);
  }

  PW_INLINE void store(const RunArgs& args, const SpanPlace& place, int slot) const {
    float* row = slot_of(args, slot) + place.in_slot;
    ptx::store_global(reinterpret_cast<Vector<float, 4>*>(row + place.column), sums);
    if (place.column == 0 || place.index % 32 == 0) {  // Each warp with part of the row needs it.
      ptx::store_global(reinterpret_cast<Vector<float, 2>*>(row + kValueDim), total);
    }
  }
};

}  // namespace pagewarp::attn
