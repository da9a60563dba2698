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
class OnlineSoftmax {
 public:
  /// Turns scores into weights, in place. The rows' scales are positive and include log2(e).
  template <int kCount>
  PW_INLINE Rescale step(float (&scores)[kCount], const float (&scale)[2]) {
    float top[2][2] = {{scores[0], scores[1]}, {scores[2], scores[3]}};
    PW_UNROLL
    for (int i = 4; i < kCount; ++i) {
      top[half_of(i)][i & 1] = ptx::max(top[half_of(i)][i & 1], scores[i]);
    }
    const float lane_top[2] = {ptx::max(top[0][0], top[0][1]), ptx::max(top[1][0], top[1][1])};

    Rescale rescale{ptx::any_lane(lane_top[0] > limit_[0] || lane_top[1] > limit_[1]), {1, 1}};
    if (rescale.needed) move_references(scores, lane_top, scale, rescale);

    PW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      scores[i] = ptx::exp2(ptx::fma(scores[i], scale[half_of(i)], offset_[half_of(i)]));
      lane_sum_[half_of(i)] += scores[i];
    }
    return rescale;
  }

  /// The whole warp calls this.
  [[nodiscard]] PW_INLINE RowTotal total(int half, float scale) const {
    return {reference_[half] * scale, quad_sum(lane_sum_[half])};
  }

 private:
  /// Weights reach at most 2^8, which fp16 holds.
  static constexpr float kHeadroomBits = 8;
  /// Past this size, the rounding of reference * scale would show in the weights.
  static constexpr float kLargestOffset = 1024;

  template <int kCount>
  PW_INLINE void move_references(float (&scores)[kCount], const float (&lane_top)[2],
                                 const float (&scales)[2], Rescale& rescale) {
    float shift[2];
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float scale = scales[half];
      const float headroom = kHeadroomBits * ptx::reciprocal(scale);
      const float top = quad_max(lane_top[half]);
      const bool moves = top > reference_[half] + headroom;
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

/// Rounds weights to the A operands of the next product: one for each 16 columns.
template <Element kType, int kCount>
PW_INLINE void pack_weights(u32 (&operands)[kCount / 8][4], const float (&weights)[kCount]) {
  PW_UNROLL
  for (int i = 0; i < kCount; i += 2) {
    operands[i / 8][(i / 2) % 4] = ptx::pack<kType>(weights[i], weights[i + 1]);
  }
}

}  // namespace pagewarp
