// Online softmax over the accumulator fragments of mma.sync and wgmma.
//
// A warp holds 16 rows. Value i of a thread's fragment is in row quad + 8 * half_of(i), and column
// column_of(i) + 2 * lane_in_quad.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp {

constexpr float kLog2E = 1.44269504089F;
constexpr float kLn2 = 0.69314718056F;

constexpr int half_of(int i) { return (i >> 1) & 1; }
constexpr int column_of(int i) { return (8 * (i >> 2)) + (i & 1); }

/// Work on columns that are hidden from a whole warp is skipped in groups of this many.
constexpr int kColumnGroup = 32;

PW_INLINE float minus_infinity() { return ptx::float_from_bits(0xFF800000); }

/// A row's weights are exp2(score - reference), with scores in base 2, and `sum` is their total.
/// A row that has seen nothing has a reference of -inf and a sum of 0.
struct RowTotal {
  float reference;
  float sum;
};

/// The factors that bring earlier sums up to date with one step of the softmax.
struct Rescale {
  bool needed;  ///< The same in all lanes.
  float factor[2];

  template <int kCount>
  PW_INLINE void apply(float (&sums)[kCount]) const {
    if (!needed) return;
    PW_UNROLL
    for (int i = 0; i < kCount; ++i) sums[i] *= factor[half_of(i)];
  }
};

/// A row's reference follows its maximum only when that has grown a good deal, so most steps need
/// neither a reduction across lanes nor a rescale. No row's result depends on another row.
///
/// A step turns `kCount` scores into weights, rounded to `kType` as the A operands of the next
/// product: one for each 16 columns. The rows' scales are positive and include log2(e).
template <Element kType, int kCount>
class OnlineSoftmax {
 public:
  using Scores = float[kCount];
  using Weights = u32[kCount / 8][4];

  /// Looks at the scores' maximum first. It needs the fewest registers.
  PW_INLINE Rescale step(Scores& scores, const float (&scale)[2], Weights& weights) {
    const Rescale rescale = settle(scores, scale);
    take(scores, scale, weights);
    return rescale;
  }

  /// If this is true in every lane, `settle` has nothing to do.
  [[nodiscard]] PW_INLINE bool is_settled(const Scores& scores) const {
    float top[2];
    find_lane_tops(scores, top);
    return !((top[0] > limit_[0]) | (top[1] > limit_[1]));
  }

  /// The first half of `step`, which has all of its branches.
  PW_INLINE Rescale settle(Scores& scores, const float (&scale)[2]) {
    float top[2];
    find_lane_tops(scores, top);
    Rescale rescale{ptx::any_lane(top[0] > limit_[0] || top[1] > limit_[1]), {1, 1}};
    if (rescale.needed) move_references(scores, top, scale, {false, false}, rescale);
    return rescale;
  }

  /// The second half.
  PW_INLINE void take(const Scores& scores, const float (&scale)[2], Weights& weights) {
    float sum[2];
    weigh(scores, scale, sum, weights);
    add(sum);
  }

  /// The first step, of which only the first `columns` may be visible. That is the same in all
  /// lanes. Whole groups of kColumnGroup after them are not looked at.
  PW_INLINE void first_step(Scores& scores, int columns, const float (&scale)[2],
                            Weights& weights) {
    float top[2];
    find_lane_tops(scores, top, columns);
    Rescale unused{};
    move_references(scores, top, scale, {false, false}, unused);
    PW_UNROLL
    for (int i = 0; i < kCount / 2; ++i) weights[i / 4][i % 4] = 0;
    weigh(scores, scale, lane_sum_, weights, columns);
  }

  /// Assumes that the references still suit, which saves finding the maximum, but keeps the scores
  /// and the weights in registers together. It writes `kEarly` operands of the weights, calls
  /// `free_rest`, and writes the others. `confirm` must follow, unless it returns true in every
  /// lane and another `hope` comes next. Both take the `sum` that the last left, or zeros.
  template <int kEarly, class Free>
  PW_INLINE bool hope(const Scores& scores, const float (&scale)[2], float (&sum)[2],
                      Weights& weights, Free free_rest) {
    add(sum);
    weigh<0, 8 * kEarly>(scores, scale, sum, weights);
    free_rest();
    weigh<8 * kEarly, kCount>(scores, scale, sum, weights);
    return suits(sum);
  }

  /// Does the last step again if its weights came out too large.
  PW_INLINE Rescale confirm(Scores& scores, const float (&scale)[2], float (&sum)[2],
                            Weights& weights) {
    Rescale rescale{ptx::any_lane(!suits(sum)), {1, 1}};
    if (rescale.needed) {
      float top[2];
      find_lane_tops(scores, top);
      move_references(scores, top, scale,
                      {quad_max(sum[0]) > kLargestSum, quad_max(sum[1]) > kLargestSum}, rescale);
      weigh(scores, scale, sum, weights);
    }
    add(sum);
    return rescale;
  }

  /// The whole warp calls this.
  [[nodiscard]] PW_INLINE RowTotal total(int half, float scale) const {
    constexpr float kLargestFloat = 3.4028234e38F;
    const float reference = reference_[half] == minus_infinity()
                                ? minus_infinity()
                                : clamp(reference_[half] * scale, -kLargestFloat, kLargestFloat);
    return {reference, quad_sum(lane_sum_[half])};
  }

 private:
  /// Weights reach at most 2^12, which fp16 holds. A larger one also makes too large a sum.
  static constexpr float kHeadroomBits = 12;
  static constexpr float kLargestSum = 2048;
  /// Past this size, the rounding of reference * scale would show in the weights.
  static constexpr float kLargestOffset = 1024;

  /// Whether value i begins a group of columns that lies past `columns`.
  static PW_INLINE bool is_past(int i, int columns) {
    return i > 0 && (2 * i) % kColumnGroup == 0 && 2 * i >= columns;
  }

  static PW_INLINE void find_lane_tops(const Scores& scores, float (&top)[2],
                                       int columns = 2 * kCount) {
    float tops[8];
    PW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (is_past(i, columns)) break;
      tops[i % 8] = i < 8 ? scores[i] : ptx::max(tops[i % 8], scores[i]);
    }
    PW_UNROLL
    for (int i = 0; i < 4; i += 2) {
      top[half_of(i)] =
          ptx::max(ptx::max(tops[i], tops[i + 1]), ptx::max(tops[i + 4], tops[i + 5]));
    }
  }

  template <int kFirst = 0, int kEnd = kCount>
  PW_INLINE void weigh(const Scores& scores, const float (&scale)[2], float (&sum)[2],
                       Weights& weights, int columns = 2 * kCount) const {
    PW_UNROLL
    for (int i = kFirst; i < kEnd; i += 2) {
      if (is_past(i, columns)) break;
      const int half = half_of(i);
      const float low = ptx::exp2(ptx::fma(scores[i], scale[half], offset_[half]));
      const float high = ptx::exp2(ptx::fma(scores[i + 1], scale[half], offset_[half]));
      sum[half] = (i < 4 ? low : sum[half] + low) + high;
      weights[i / 8][(i / 2) % 4] = ptx::pack<kType>(low, high);
    }
  }

  PW_INLINE void add(const float (&sum)[2]) {
    lane_sum_[0] += sum[0];
    lane_sum_[1] += sum[1];
  }

  [[nodiscard]] PW_INLINE bool suits(const float (&sum)[2]) const {
    return !((limit_[0] == minus_infinity()) | (limit_[1] == minus_infinity()) |
             (ptx::max(sum[0], sum[1]) > kLargestSum));
  }

  /// A row that is `due` moves to its maximum even if that is within the headroom.
  PW_INLINE void move_references(Scores& scores, const float (&lane_top)[2],
                                 const float (&scales)[2], const bool (&due)[2], Rescale& rescale) {
    float shift[2];
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float scale = scales[half];
      const float headroom = kHeadroomBits * ptx::reciprocal(scale);
      const float top = quad_max(lane_top[half]);
      // The sum in a huge row's limit could round up by far more than the headroom.
      const float growth = top - reference_[half];
      const bool moves = due[half] ? growth > 0 : top > limit_[half] && growth > headroom;
      const float reference = moves ? top : reference_[half];
      rescale.factor[half] = moves ? ptx::exp2((reference_[half] - top) * scale) : 1.0F;
      lane_sum_[half] *= rescale.factor[half];
      reference_[half] = reference;

      // A huge reference is subtracted exactly instead, and brings every later step here too.
      const float offset = reference == minus_infinity() ? 0.0F : -reference * scale;
      const bool huge = ptx::max(offset, -offset) > kLargestOffset;
      shift[half] = huge ? reference : 0.0F;
      offset_[half] = huge ? 0.0F : offset;
      limit_[half] = huge ? minus_infinity() : reference + headroom;
    }
    if (ptx::any_lane(shift[0] != 0 || shift[1] != 0)) {
      PW_UNROLL
      for (int i = 0; i < kCount; ++i) scores[i] -= shift[half_of(i)];
    }
  }

  float reference_[2] = {minus_infinity(), minus_infinity()};
  float limit_[2] = {minus_infinity(), minus_infinity()};  ///< Higher scores need a second look.
  float offset_[2] = {0, 0};
  float lane_sum_[2] = {0, 0};
};

}  // namespace pagewarp
