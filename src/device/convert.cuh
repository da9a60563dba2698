// Conversions between storage formats, on every architecture. The first element is in the lowest
// bits.
#pragma once

#include "device/ptx/math.cuh"
#include "device/types.h"

namespace pagewarp {

/// `kCount` elements as they are stored: at least a word, and at most 16 bytes.
template <Element kType, int kCount>
using Stored = Vector<u32, kCount * element_bytes(kType) / 4>;

/// The lower (0) or upper (1) two of a word's four FP8 numbers, as a pair of a 16-bit type.
/// It is exact for finite numbers. The codes of NaN and infinity may come out finite.
template <Element kFrom, Element kTo, int kHalf>
PW_INLINE u32 widen_pair(u32 word) {
  static_assert(is_fp8(kFrom) && element_bytes(kTo) == 2);
  if constexpr (kFrom == Element::kE5M2 && kTo == Element::kF16) {
    return ptx::permute_bytes(word, 0, kHalf == 0 ? 0x1404 : 0x3424);
#if PW_FEATURE_ARCH >= 89
  } else if constexpr (kTo == Element::kF16) {
    return ptx::f16_pair_from_e4m3<kHalf>(word);
#endif
  } else {
    // Moves exponent and mantissa to the wide type's fields. The product then corrects the
    // exponent's bias, and normalises subnormal numbers.
    constexpr int kMantissaBits = kTo == Element::kF16 ? 10 : 7;
    constexpr int kBias = kTo == Element::kF16 ? 15 : 127;
    constexpr int kShift = kMantissaBits - (kFrom == Element::kE4M3 ? 3 : 2);
    constexpr u32 kFields = (0x8000U | (0x7FU << kShift)) * 0x10001U;
    constexpr u32 kFactor = u32{(2 * kBias) - (kFrom == Element::kE4M3 ? 7 : 15)} << kMantissaBits;
    const u32 sign_extended = ptx::permute_bytes(word, 0, kHalf == 0 ? 0x9180 : 0xB3A2);
    return ptx::multiply_pairs<kTo>((sign_extended << kShift) & kFields, kFactor * 0x10001U);
  }
}

template <Element kType>
PW_INLINE void unpack_pair(u32 pair, float* values) {
  values[0] =
      kType == Element::kF16 ? ptx::float_from_f16<0>(pair) : ptx::float_from_bits(pair << 16);
  values[1] = kType == Element::kF16 ? ptx::float_from_f16<1>(pair)
                                     : ptx::float_from_bits(pair & 0xFFFF0000U);
}

template <Element kType, int kCount>
PW_INLINE void to_floats(Stored<kType, kCount> stored, float (&values)[kCount]) {
  PW_UNROLL
  for (int i = 0; i < kCount * element_bytes(kType) / 4; ++i) {
    if constexpr (is_fp8(kType)) {
      unpack_pair<Element::kF16>(widen_pair<kType, Element::kF16, 0>(stored.at[i]), &values[4 * i]);
      unpack_pair<Element::kF16>(widen_pair<kType, Element::kF16, 1>(stored.at[i]),
                                 &values[(4 * i) + 2]);
    } else if constexpr (kType == Element::kF32) {
      values[i] = ptx::float_from_bits(stored.at[i]);
    } else {
      unpack_pair<kType>(stored.at[i], &values[2 * i]);
    }
  }
}

template <Element kType>
constexpr float kLargestFp8 = kType == Element::kE4M3 ? 448.0F : 57344.0F;

/// What ptx::pack_fp8 does to one number, for GPUs that lack it.
template <Element kType>
PW_INLINE u32 round_to_fp8(float value) {
  constexpr int kDropped = kType == Element::kE4M3 ? 20 : 21;  // Bits of a float's mantissa.
  constexpr u32 kBiasGap = u32{kType == Element::kE4M3 ? 120 : 112} << 23;
  const u32 magnitude = ptx::bits_of(value) & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return 0x7F;
  const u32 sign = (ptx::bits_of(value) >> 24) & 0x80U;
  const u32 bits = lesser(magnitude, ptx::bits_of(kLargestFp8<kType>));
  if (bits < kBiasGap + (1U << 23)) {
    // Adding a number whose last place is the subnormal step rounds to that step.
    constexpr u32 kRounder = kBiasGap + (u32{kDropped + 1} << 23);
    return sign |
           (ptx::bits_of(ptx::float_from_bits(bits) + ptx::float_from_bits(kRounder)) - kRounder);
  }
  const u32 to_even = (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1U);
  return sign | ((bits - kBiasGap + to_even) >> kDropped);
}

/// Rounds two numbers to a 16-bit or FP8 type, to nearest even. FP8 saturates.
template <Element kType>
PW_INLINE u32 round_pair(float low, float high) {
  if constexpr (is_fp8(kType)) {
#if PW_FEATURE_ARCH >= 89
    return ptx::pack_fp8<kType>(low, high);
#else
    return round_to_fp8<kType>(low) | (round_to_fp8<kType>(high) << 8);
#endif
  } else {
    return ptx::pack<kType>(low, high);
  }
}

template <Element kType, int kCount>
PW_INLINE Stored<kType, kCount> from_floats(const float (&values)[kCount]) {
  Stored<kType, kCount> stored;
  PW_UNROLL
  for (int i = 0; i < kCount * element_bytes(kType) / 4; ++i) {
    if constexpr (is_fp8(kType)) {
      stored.at[i] = round_pair<kType>(values[4 * i], values[(4 * i) + 1]) |
                     (round_pair<kType>(values[(4 * i) + 2], values[(4 * i) + 3]) << 16);
    } else if constexpr (kType == Element::kF32) {
      stored.at[i] = ptx::bits_of(values[i]);
    } else {
      stored.at[i] = round_pair<kType>(values[2 * i], values[(2 * i) + 1]);
    }
  }
  return stored;
}

}  // namespace pagewarp
