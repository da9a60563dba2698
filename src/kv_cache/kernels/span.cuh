// Sixteen adjacent channels of a new row, in one lane's registers.
#pragma once

#include "device/convert.cuh"
#include "device/lane_reduce.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "kv_cache/kernels/quantise.h"

namespace pagewarp::kv_cache {

constexpr int kSpanChannels = 16;

PW_INLINE float rounded_scale(float scale, bool to_power_of_two) {
  return to_power_of_two ? ptx::float_from_bits(power_of_two_above(ptx::bits_of(scale))) : scale;
}

template <Element kType>
class Span {
 public:
  /// Span number `index` of a row. It holds zeros if it does not exist.
  PW_INLINE Span(const u8* row, int index, bool exists = true) : index_(index) {
    PW_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      pieces_[i] =
          exists ? ptx::load_global(reinterpret_cast<const Piece*>(row) + piece(i)) : Piece{};
    }
  }

  /// Of the `kChannels` channels that adjacent lanes hold. The whole warp calls it.
  template <int kChannels>
  [[nodiscard]] PW_INLINE float largest_magnitude() const {
    float values[kSpanChannels];
    widen(values);
    float largest = 0;
    PW_UNROLL
    for (const float value : values) largest = ptx::max(largest, finite_magnitude(value));
    return reduce_lanes<kChannels / kSpanChannels>(largest, Max{});
  }

  /// Copies the span to its place in a row, or quantises it if that is FP8.
  template <Element kTo>
  PW_INLINE void store(u8* row, [[maybe_unused]] float scale) const {
    auto* pieces = reinterpret_cast<Piece*>(row);
    if constexpr (kTo == kType) {
      PW_UNROLL
      for (int i = 0; i < kPieces; ++i) ptx::store_global(pieces + piece(i), pieces_[i]);
    } else {
      float values[kSpanChannels];
      widen(values);
      // A product with the reciprocal would round some ties the other way.
      PW_UNROLL
      for (float& value : values) value /= scale;
      ptx::store_global(pieces + index_, from_floats<kTo>(values));
    }
  }

  /// The scale is a power of two, so its reciprocal is exact.
  PW_INLINE void store_fp4(u8* row, float scale) const {
    float values[kSpanChannels];
    widen(values);
    const float reciprocal = 1 / scale;
    Vector<u32, 2> codes{};
    PW_UNROLL
    for (int i = 0; i < kSpanChannels; ++i) {
      codes.at[i / 8] |= e2m1_code(values[i] * reciprocal) << (4 * (i % 8));
    }
    ptx::store_global(reinterpret_cast<Vector<u32, 2>*>(row) + index_, codes);
  }

 private:
  using Piece = Vector<u32, 4>;
  static constexpr int kPieces = element_bytes(kType);
  static constexpr int kPieceChannels = kSpanChannels / kPieces;

  [[nodiscard]] PW_INLINE int piece(int i) const { return (index_ * kPieces) + i; }

  PW_INLINE void widen(float (&values)[kSpanChannels]) const {
    PW_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      float part[kPieceChannels];
      to_floats<kType>(pieces_[i], part);
      PW_UNROLL
      for (int j = 0; j < kPieceChannels; ++j) values[(i * kPieceChannels) + j] = part[j];
    }
  }

  int index_;
  Piece pieces_[kPieces];
};

}  // namespace pagewarp::kv_cache
