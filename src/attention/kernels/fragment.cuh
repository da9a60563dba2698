// The running attention of 16 rows in one warp's registers. Every kernel is built from these.
#pragma once

#include "attention/kernels/scoring.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// Whole warps call every member but `row`.
class Fragment {
 public:
  float sums[kSumCount];  ///< Weights times values, not yet divided by the sum of weights.
  int first_row;          ///< Within the task's tile.

  PW_INLINE void start(const RunArgs& args, const Task& task, int kv_head, int row_in_tile) {
    first_row = row_in_tile;
    PW_UNROLL
    for (float& sum : sums) sum = 0;
    scoring_.start(args, task, kv_head, first_row);
  }

  [[nodiscard]] PW_INLINE int row(int half) const { return first_row + quad_index() + (8 * half); }

  /// Turns a tile's dot products into weights. `sums` must be rescaled before it takes them.
  PW_INLINE Rescale weigh(const RunArgs& args, const Task& task, float (&scores)[kScoreCount],
                          int first_key) {
    scoring_.apply(args.problem, task, scores, first_key);
    if constexpr (Variant::kSoftmax) return softmax_.step(scores, scoring_.softmax_scale);
    return {};
  }

  /// Without softmax, every piece has the same reference, so merging just adds.
  [[nodiscard]] PW_INLINE RowTotal total(int half) const {
    if constexpr (Variant::kSoftmax) return softmax_.total(half, scoring_.softmax_scale[half]);
    return {};
  }

 private:
  Scoring scoring_;
  OnlineSoftmax softmax_;
};

}  // namespace pagewarp::attn
