// MXFP4 to int8, whose products take half the time of bf16's.
//
// Doubled, the magnitudes are whole numbers up to 12, so a byte has room to shift them up by 3. A
// row whose scales are that close is int8 times half its least scale. The dot of two such rows is
// below 2^21, and so is exact in both forms. With the limits below, nothing after it overflows or
// underflows either, so a logit has the same bits whichever form it was made in.
#pragma once

#include "device/ptx/math.cuh"
#include "device/types.h"

namespace pagewarp::indexer {

/// The four scales of a key, or of a query's head.
class BlockScales {
 public:
  explicit PW_INLINE BlockScales(u32 word)
      : least_(lesser(lesser(byte_of(word, 0), byte_of(word, 1)),
                      lesser(byte_of(word, 2), byte_of(word, 3)))),
        excess_(word - (least_ * 0x01010101U)) {}

  static PW_INLINE u32 byte_of(u32 word, int block) {
    return ptx::permute_bytes(word, 0, 0x4440 + block);
  }

  [[nodiscard]] PW_INLINE bool fit_integers() const {
    return (excess_ & ~kShiftBits) == 0 && least_ - (127 - kMostExponent) <= 2 * kMostExponent;
  }

  /// A byte for each block: how far up its magnitudes are shifted.
  [[nodiscard]] PW_INLINE u32 shifts() const { return excess_ & kShiftBits; }

  /// The least scale, times 2^`exponent`.
  [[nodiscard]] PW_INLINE float least(int exponent = 0) const {
    return ptx::float_from_bits((least_ + exponent) << 23);
  }

 private:
  static constexpr u32 kShiftBits = 0x03030303U;
  static constexpr u32 kMostExponent = 30;

  u32 least_;
  u32 excess_;
};

PW_INLINE bool weight_fits_integers(float weight) {
  return weight == 0 || (fabsf(weight) >= 0x1p-40F && fabsf(weight) <= 0x1p40F);
}

/// A scale block is 32 channels, or 8 words of int8.
inline constexpr int kBlockWords = 8;

/// A selector whose top bit is set picks the sign of a byte, which here is 0. So one look-up gives
/// the positive numbers and another the negative ones.
PW_INLINE void widen_to_int8(Vector<u32, 4> codes, u32 shift, u32 (&words)[kBlockWords]) {
  constexpr u32 kOffset = 0x80808080U;  // With it, no byte borrows from the next.
  const u32 low = 0x03020100U << shift;
  const u32 high = 0x0C080604U << shift;
  PW_UNROLL
  for (int i = 0; i < kBlockWords; ++i) {
    const u32 four = codes.at[i / 2] >> (16 * (i % 2));
    const u32 positive = ptx::permute_bytes(low, high, four);
    const u32 negative = ptx::permute_bytes(low, high, four ^ 0x8888);
    words[i] = (kOffset + positive - negative) ^ kOffset;
  }
}

/// relu(dot) / 2^23, in one instruction. As floats, the bits of a positive dot are dot / 2^149, and
/// those of a negative one are NaN.
PW_INLINE float scaled_relu(int dot) {
  return ptx::multiply_saturated(ptx::float_from_bits(static_cast<u32>(dot)), 0x1p126F);
}

/// Undoes that division, and the doubling of both operands.
inline constexpr int kLogitExponent = 23 - 2;

}  // namespace pagewarp::indexer
