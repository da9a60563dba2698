// Floating-point instructions and conversions.
#pragma once

#include "device/types.h"

namespace pagewarp::ptx {

PW_INLINE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
PW_INLINE u32 bits_of(float value) { return __float_as_uint(value); }
PW_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }

/// If one argument is NaN, the other.
PW_INLINE float max(float a, float b) { return fmaxf(a, b); }

// Approximations from the special function unit. They flush subnormal numbers to zero.

PW_INLINE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

PW_INLINE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

PW_INLINE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Rounds two numbers to a 16-bit type, to nearest even; `low` takes the lower half.
template <Element kType>
PW_INLINE u32 pack(float low, float high) {
  static_assert(element_bytes(kType) == 2);
  u32 pair;
  if constexpr (kType == Element::kF16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

}  // namespace pagewarp::ptx
