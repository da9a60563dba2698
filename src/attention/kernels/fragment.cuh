// The running attention of 16 rows in one warp's registers. Every kernel is built from these.
#pragma once

#include "attention/kernels/scoring.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/math.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

using Scores = float[kScoreCount];
using Weights = u32[kKeySteps][4];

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
  PW_INLINE Rescale weigh(const RunArgs& args, const Task& task, Scores& scores, int first_key,
                          Weights& weights) {
    scoring_.apply(args.problem, task, scores, first_key);
    if constexpr (Variant::kSoftmax) return softmax_.step(scores, scoring_.softmax_scale, weights);
    return take_as_weights(scores, weights);
  }

  // `weigh` in three parts, of which only the second has branches.

  /// If this returns true in every lane, `settle` may be left out.
  PW_INLINE bool score(const RunArgs& args, const Task& task, Scores& scores, int first_key) const {
    scoring_.apply_options(args.problem, task, scores, first_key);
    return !scoring_.on_edge(first_key) & (!Variant::kSoftmax || softmax_.is_settled(scores));
  }

  /// Hides what the rows do not see, and rescales `sums` if the references must move.
  PW_INLINE void settle(Scores& scores, int first_key) {
    scoring_.apply_range(scores, first_key);
    if constexpr (Variant::kSoftmax) softmax_.settle(scores, scoring_.softmax_scale).apply(sums);
  }

  PW_INLINE void exponentiate(Scores& scores, Weights& weights) {
    if constexpr (Variant::kSoftmax) {
      softmax_.take(scores, scoring_.softmax_scale, weights);
    } else {
      take_as_weights(scores, weights);
    }
  }

  [[nodiscard]] PW_INLINE Reach reach(int first_key) const { return scoring_.reach(first_key); }

  /// `weigh` for the first tile, which often lies on the diagonal.
  PW_INLINE void weigh_first(const RunArgs& args, const Task& task, Scores& scores, int first_key,
                             Reach reach, Weights& weights) {
    if constexpr (Variant::kSoftmax) {
      scoring_.apply_options(args.problem, task, scores, first_key);
      scoring_.apply_range(scores, first_key, reach);
      softmax_.first_step(scores, reach.any, scoring_.softmax_scale, weights);
    } else {
      weigh(args, task, scores, first_key, weights);
    }
  }

  /// `weigh` for later tiles: faster, at the price of registers. See OnlineSoftmax::hope. It calls
  /// `free_early` before it writes the first `kEarly` operands of the weights, and `free_rest`
  /// before the others.
  template <int kEarly, class FreeEarly, class FreeRest>
  PW_INLINE bool hope(const RunArgs& args, const Task& task, Scores& scores, int first_key,
                      float (&sum)[2], Weights& weights, FreeEarly free_early, FreeRest free_rest) {
    scoring_.apply(args.problem, task, scores, first_key);
    free_early();
    if constexpr (Variant::kSoftmax) {
      return softmax_.hope<kEarly>(scores, scoring_.softmax_scale, sum, weights, free_rest);
    }
    free_rest();
    take_as_weights(scores, weights);
    return true;
  }

  PW_INLINE void confirm(Scores& scores, float (&sum)[2], Weights& weights) {
    if constexpr (Variant::kSoftmax)
      softmax_.confirm(scores, scoring_.softmax_scale, sum, weights).apply(sums);
  }

  /// Without softmax, every piece has the same reference, so merging just adds.
  [[nodiscard]] PW_INLINE RowTotal total(int half) const {
    if constexpr (Variant::kSoftmax) return softmax_.total(half, scoring_.softmax_scale[half]);
    return {};
  }

 private:
  static PW_INLINE Rescale take_as_weights(const Scores& scores, Weights& weights) {
    PW_UNROLL
    for (int i = 0; i < kScoreCount; i += 2)
      weights[i / 8][(i / 2) % 4] = ptx::pack<kWeightType>(scores[i], scores[i + 1]);
    return {};
  }

  Scoring scoring_;
  OnlineSoftmax<kWeightType, kScoreCount> softmax_;
};

}  // namespace pagewarp::attn
