// From the e4m3 of a cache to the queries' type: stored * scale, rounded once.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/types.h"

namespace pagewarp::mla {

/// Widens any eight numbers, by way of floats.
template <Element kType>
PW_INLINE Vector<u32, 4> widen(Vector<u32, 2> bytes, float scale) {
  float values[8];
  to_floats<Element::kE4M3>(bytes, values);
  PW_UNROLL
  for (float& value : values) value *= scale;
  return from_floats<kType>(values);
}

/// Whether `widen_short` can take this scale: it has no more bits than a bfloat16, as a power of
/// two has, and is from 0 to below 256.
PW_INLINE bool is_short_scale(float scale) {
  return (ptx::bits_of(scale) & 0xFFFFU) == 0 && ptx::bits_of(scale) < ptx::bits_of(256.0F);
}

PW_INLINE bool are_short_scales(Vector<float, 4> scales) {
  u32 any = 0;
  u32 largest = 0;
  PW_UNROLL
  for (const float scale : scales.at) {
    any |= ptx::bits_of(scale);
    largest = greater(largest, ptx::bits_of(scale));
  }
  return is_short_scale(ptx::float_from_bits(largest | (any & 0xFFFFU)));
}

/// The same as `widen` to bfloat16 of the lower or upper eight numbers, in fewer instructions, but
/// the code of NaN counts as 480.
PW_INLINE Vector<u32, 4> widen_short(const Vector<u32, 4>& bytes, bool upper, float scale) {
  // A byte's fields, moved to a bfloat16's, give its value / 2^120.
  const u32 factor = ptx::permute_bytes(ptx::bits_of(scale * 0x1p120F), 0, 0x3232);
  Vector<u32, 4> pairs;
  PW_UNROLL
  for (int i = 0; i < 4; ++i) {
    const u32 selector = (i % 2 == 0 ? 0x9180 : 0xB3A2) + (upper ? 0x4444 : 0);
    const u32 sign_extended = ptx::permute_bytes(bytes.at[i / 2], bytes.at[2 + (i / 2)], selector);
    pairs.at[i] = ptx::multiply_pairs<Element::kBF16>((sign_extended << 4) & 0x87F087F0U, factor);
  }
  return pairs;
}

}  // namespace pagewarp::mla
