// One lane's part of a query, a key or a value.
#pragma once

#include "device/lane_reduce.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/thread.cuh"
#include "device/row_lanes.h"
#include "device/span.cuh"
#include "device/types.h"
#include "rope/kernels/problem.h"

namespace pagewarp::rope {

/// The first `kRotary` of its `kDim` columns turn. Their units come first.
template <int kDim, int kRotary>
class HeadRow {
 public:
  static constexpr RowLanes kLanes = kConfig.lanes_of(kDim, kRotary);
  static constexpr int kRotaryUnits = ceil_div(kRotary, kUnitColumns);
  static constexpr int kCopiedUnits = ceil_div(kDim - kRotary, kUnitColumns);

  /// Of every span, and of a unit's eight pairs. Interleaved pairs must stay in one lane, and woven
  /// spans of the two kinds of unit would have different strides.
  static constexpr Weave kWeave{kConfig.run,
                                kConfig.interleaved || kCopiedUnits > 0 ? 1 : kRotaryUnits};

  PW_INLINE HeadRow(const u8* row, int lane) : lane_(lane) {
    for_each_span([&](int step, int half, int first, int end) {
      spans_[step][half] = Span::load(row, first, end);
    });
  }

  PW_INLINE void widen() {
    for_each_span(
        [&](int step, int half, int, int) { spans_[step][half].widen(values_[step][half]); });
  }

  /// `angles(first_pair, cos, sin)` gives those of eight pairs.
  template <class Angles>
  PW_INLINE void rotate(Angles angles) {
    PW_UNROLL
    for (int step = 0; step < kLanes.steps; ++step) {
      if (unit_of(step) >= kRotaryUnits) break;
      SpanFloats cos;
      SpanFloats sin;
      angles(kWeave.first(unit_of(step)), cos, sin);
      PW_UNROLL
      for (int i = 0; i < kSpanColumns; ++i) {
        auto& unit = values_[step];
        float& a = kConfig.interleaved ? unit[i / 4][2 * (i % 4)] : unit[0][i];
        float& b = kConfig.interleaved ? unit[i / 4][(2 * (i % 4)) + 1] : unit[1][i];
        const float turned = ptx::fma(a, cos[i], -b * sin[i]);
        b = ptx::fma(b, cos[i], a * sin[i]);
        a = turned;
      }
    }
  }

  /// To the type of the input.
  PW_INLINE void round() {
    for_each_span([&](int step, int half, int, int) {
      Span::rounded(values_[step][half]).widen(values_[step][half]);
    });
  }

  /// The whole warp calls it.
  [[nodiscard]] PW_INLINE float largest_magnitude() const {
    float largest = 0;
    for_each_span([&](int step, int half, int, int) {
      PW_UNROLL
      for (const float value : values_[step][half]) largest = ptx::max(largest, fabsf(value));
    });
    return reduce_lanes<kLanes.lanes>(largest, Max{});
  }

  /// Only FP8 is scaled.
  template <Element kTo>
  PW_INLINE void store(u8* row, float scale) const {
    for_each_span([&](int step, int half, int first, int end) {
      SpanFloats values;
      PW_UNROLL
      for (int i = 0; i < kSpanColumns; ++i) {
        values[i] = is_fp8(kTo) ? values_[step][half][i] / scale : values_[step][half][i];
      }
      StoredSpan<kTo, kWeave>::rounded(values).store(row, first, end);
    });
  }

 private:
  using Span = StoredSpan<kConfig.type, kWeave>;

  [[nodiscard]] PW_INLINE int unit_of(int step) const { return (step * kLanes.lanes) + lane_; }

  /// Calls `visit(step, half, first, end)` with the columns of each span.
  template <class Visit>
  PW_INLINE void for_each_span(Visit visit) const {
    PW_UNROLL
    for (int i = 0; i < 2 * kLanes.steps; ++i) {
      const int unit = unit_of(i / 2);
      const int half = i % 2;
      int first = kRotary + ((unit - kRotaryUnits + (half * kCopiedUnits)) * kSpanColumns);
      int end = unit < kRotaryUnits + kCopiedUnits ? kDim : 0;
      if (unit < kRotaryUnits) {
        first = kConfig.interleaved ? ((2 * unit) + half) * kSpanColumns
                                    : (half * kRotary / 2) + kWeave.first(unit);
        end = kConfig.interleaved || half == 1 ? kRotary : kRotary / 2;
      }
      visit(i / 2, half, first, end);
    }
  }

  int lane_;
  Span spans_[kLanes.steps][2];
  SpanFloats values_[kLanes.steps][2];
};

}  // namespace pagewarp::rope
