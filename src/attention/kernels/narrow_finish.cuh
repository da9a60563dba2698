// How a block ends a narrow task whose rows are spread over several warps or blocks.
//
// There are few rows and maybe many parts, so all threads share the merging: each takes spans of
// four columns. Warps leave their parts in their idle rings, and pieces theirs in slots, both as
// rows of sums followed by the row's total.
#pragma once

#include "attention/kernels/config.h"
#include "attention/kernels/fragment.cuh"
#include "attention/kernels/merge.cuh"
#include "attention/kernels/narrow_stream.cuh"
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
constexpr int kSpansPerRow = kValueDim / 4;
constexpr int kWarpBytes = KeyStream::kBytes;
static_assert(kMathWarps * kWarpBytes == kConfig.shared_bytes());
// A warp's idle ring holds its partial result.
constexpr int kPartialBytes = kNarrowRows * kPartialRowFloats * 4;
static_assert(kPartialBytes <= kWarpBytes);

PW_INLINE ptx::SharedAddress memory_of_warp(int warp) {
  return ptx::shared_base() + (warp * kWarpBytes);
}

/// With the largest heads no register is spare during the task, and more code here spills some.
constexpr bool kHasSpareRegisters = kValueDim <= 192;

/// The thread's index, in a form from which the compiler computes nothing ahead of the task.
PW_INLINE int late_thread_index() {
  return kHasSpareRegisters ? ptx::thread_index() : ptx::shuffle_xor(ptx::thread_index(), 0);
}

struct Span {
  Vector<float, 2> total{{minus_infinity(), 0}};
  Vector<float, 4> sums{};

  [[nodiscard]] PW_INLINE RowTotal row_total() const { return {total.at[0], total.at[1]}; }

  /// Takes in the first `count` of `parts`.
  template <int kMost>
  PW_INLINE void merge(const Span (&parts)[kMost], int count) {
    RowTotal totals[kMost];
    PW_UNROLL
    for (int i = 0; i < kMost; ++i) totals[i] = parts[i].row_total();
    RowTotal merged = row_total();
    const MergeFactors<kMost> factors(merged, totals, count);
    total = {{merged.reference, merged.sum}};
    PW_UNROLL
    for (int j = 0; j < 4; ++j)
      sums.at[j] = factors.add(sums.at[j], [&](int i) { return parts[i].sums.at[j]; });
  }
};

PW_INLINE void store_warp_part(const Task& task, int warp, const Fragment& fragment) {
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    const RowTotal total = fragment.total(half);
    if (fragment.row(half) >= task.rows) continue;
    const ptx::SharedAddress row =
        memory_of_warp(warp) + (fragment.row(half) * kPartialRowFloats * 4);
    PW_UNROLL
    for (int i = 2 * half; i < kValueDim / 2; i += 4) {
      ptx::store_shared(row + (4 * (column_of(i) + (2 * lane_in_quad()))),
                        Vector<float, 2>{{fragment.sums[i], fragment.sums[i + 1]}});
    }
    if (lane_in_quad() == 0)
      ptx::store_shared(row + (4 * kValueDim), Vector<float, 2>{{total.reference, total.sum}});
  }
}

/// A task's rows, counted through all the rows of one head before the next.
class BlockRows {
 public:
  explicit PW_INLINE BlockRows(const Task& task)
      : task_(task), inverse_(ptx::reciprocal(static_cast<float>(task.rows))) {}

  [[nodiscard]] PW_INLINE int spans() const {
    return (task_.rows << task_.head_shift) * kSpansPerRow;
  }

  /// row / rows, which for such small numbers is quickest in floating point.
  [[nodiscard]] PW_INLINE int head_of(int row) const {
    return static_cast<int>((static_cast<float>(row) + 0.5F) * inverse_);
  }

  [[nodiscard]] PW_INLINE int row_in_head(int row) const {
    return row - (head_of(row) * task_.rows);
  }

  [[nodiscard]] PW_INLINE RowPlace place_of(const Problem& problem, int row) const {
    return task_.place_of(problem, task_.first_head + head_of(row), row_in_head(row));
  }

 private:
  const Task& task_;
  float inverse_;
};

/// Merges the warps of each head, into the output or into this piece's slot.
PW_INLINE void merge_warps(const RunArgs& args, const Task& task, const BlockRows& rows) {
  const int sharers = kMathWarps >> task.head_shift;
  PW_NO_UNROLL
  for (int span = late_thread_index(); span < rows.spans(); span += kThreads) {
    const int row = span / kSpansPerRow;
    const int column = span % kSpansPerRow * 4;
    const ptx::SharedAddress first =
        memory_of_warp(rows.head_of(row)) + (rows.row_in_head(row) * kPartialRowFloats * 4);
    Span parts[kMathWarps];
    PW_UNROLL
    for (int i = 0; i < kMathWarps; ++i) {
      const ptx::SharedAddress source =
          first + (lesser(i, sharers - 1) * (kWarpBytes << task.head_shift));
      parts[i] = {ptx::load_shared<Vector<float, 2>>(source + (kValueDim * 4)),
                  ptx::load_shared<Vector<float, 4>>(source + (column * 4))};
    }
    Span merged;
    merged.merge(parts, sharers);
    if (task.pieces == 1) {
      write_columns(args, task, rows.place_of(args.problem, row), column, merged.row_total(),
                    merged.sums);
      continue;
    }
    float* target = slot_of(args, task.first_slot + task.piece) + (row * kPartialRowFloats);
    ptx::store_global(reinterpret_cast<Vector<float, 4>*>(target + column), merged.sums);
    if (column == 0 || span % 32 == 0) {  // Each warp that has part of the row needs it.
      ptx::store_global(reinterpret_cast<Vector<float, 2>*>(target + kValueDim), merged.total);
    }
  }
}

constexpr int kMostInFlight = 16;

/// Merges the slots of all pieces into the output. Only the largest `kInFlight` takes more pieces
/// than that.
template <int kInFlight>
PW_INLINE void merge_pieces(const RunArgs& args, const Task& task, const BlockRows& rows) {
  PW_NO_UNROLL
  for (int span = late_thread_index(); span < rows.spans(); span += kThreads) {
    const int row = span / kSpansPerRow;
    const int column = span % kSpansPerRow * 4;
    const RowPlace place = rows.place_of(args.problem, row);
    Span merged;
    PW_NO_UNROLL
    for (int piece = 0; piece < (kInFlight < kMostInFlight ? 1 : task.pieces); piece += kInFlight) {
      const int count = task.pieces - piece;
      const float* first = slot_of(args, task.first_slot + piece) + (row * kPartialRowFloats);
      Span parts[kInFlight];
      PW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        // Past the end, the last piece is loaded again and not used, which keeps the loads in one
        // run.
        const float* source = first + (lesser(i, count - 1) * args.lists.slot_floats);
        parts[i] = {
            ptx::load_global_fresh(reinterpret_cast<const Vector<float, 2>*>(source + kValueDim)),
            ptx::load_global_fresh(reinterpret_cast<const Vector<float, 4>*>(source + column))};
      }
      merged.merge(parts, count);
    }
    write_columns(args, task, place, column, merged.row_total(), merged.sums);
  }
}

/// A warp has the same spans in every piece, so it counts its arrival apart from the others.
PW_INLINE void merge_if_last(const RunArgs& args, const Task& task, const BlockRows& rows) {
  static_assert(kMathWarps <= kCountersPerSlot);
  ptx::sync_warp();
  const int warp = late_thread_index() >> 5;
  if (kHasSpareRegisters && warp * 32 >= rows.spans()) return;
  if (!ptx::any_lane(lane_index() == 0 && arrives_last(args, task, warp))) return;
  ptx::sync_warp();
  // Every load and factor costs time, whether or not there is a piece for it.
  if (kHasSpareRegisters && task.pieces <= 4) {
    merge_pieces<4>(args, task, rows);
  } else if (kHasSpareRegisters && task.pieces <= 8) {
    merge_pieces<8>(args, task, rows);
  } else {
    merge_pieces<kMostInFlight>(args, task, rows);
  }
}

/// Touches the memory that a split task ends in, so that its addresses are translated by then.
PW_INLINE void prepare_finish(const RunArgs& args, const Task& task) {
  if (!kHasSpareRegisters || task.pieces == 1 || ptx::thread_index() != 0) return;
  ptx::prefetch_line(args.lists.counters + (task.first_slot * kCountersPerSlot));
  ptx::prefetch_line(slot_of(args, task.first_slot + task.piece));
  ptx::prefetch_line(args.problem.out.row(task.request.query_start, 0));
}

PW_INLINE void finish_together(const RunArgs& args, const Task& task, int warp,
                               const Fragment& fragment) {
  store_warp_part(task, warp, fragment);
  ptx::sync_block();
  const BlockRows rows(task);
  merge_warps(args, task, rows);
  if (task.pieces > 1) merge_if_last(args, task, rows);
  ptx::sync_block();  // The next task's copies overwrite the warps' parts.
}

}  // namespace pagewarp::attn
