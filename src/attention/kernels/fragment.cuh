// The running attention of 16 rows in one warp's registers. Every kernel is built from these.
#pragma once

#include "attention/kernels/task.cuh"
#include "attention/kernels/visibility.h"
#include "attention/kernels/work.h"
#include "device/ptx/thread.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

struct Fragment {
  float sums[kSumCount];  ///< Weights times values, not yet divided by the sum of weights.
  OnlineSoftmax softmax;
  float scale[2];       ///< From the dot products of this thread's two rows to scores in base 2.
  KeyRange visible[2];  ///< Of this thread's two rows.
  int first_row;        ///< Within the task's tile.

  PW_INLINE void start(const RunArgs& args, const Task& task, int row_in_tile) {
    const Problem& problem = args.problem;
    first_row = row_in_tile;
    PW_UNROLL
    for (float& sum : sums) sum = 0;
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int token = problem.group.quotient(task.first_row + row(half));
      scale[half] = args.scale_log2;
      visible[half] = problem.visibility.keys_of(task.request, token);
    }
  }

  [[nodiscard]] PW_INLINE int row(int half) const { return first_row + quad_index() + (8 * half); }

  /// Turns a tile's dot products into weights. `sums` must be rescaled before it takes them.
  PW_INLINE Rescale weigh(const RunArgs& args, float (&scores)[kScoreCount], int first_key) {
    if (ptx::any_lane(first_key + kTileKeys > visible[0].end)) hide_keys(scores, first_key);
    return softmax.step(scores, scale);
  }

  /// The whole warp calls this.
  [[nodiscard]] PW_INLINE RowTotal total(int half) const {
    return softmax.total(half, scale[half]);
  }

 private:
  /// Selects instead of adding, as a hidden key may hold anything.
  PW_INLINE void hide_keys(float (&scores)[kScoreCount], int first_key) const {
    const int lane_key = first_key + (2 * lane_in_quad());
    PW_UNROLL
    for (int i = 0; i < kScoreCount; ++i) {
      if (column_of(i) >= visible[half_of(i)].end - lane_key) scores[i] = minus_infinity();
    }
  }
};

}  // namespace pagewarp::attn
