// Floating-point instructions and conversions.
#pragma once

#include "device/types.h"

namespace pagewarp::ptx {

PW_INLINE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
PW_INLINE u32 bits_of(float value) { return __float_as_uint(value); }
PW_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }

PW_INLINE int count_bits(u32 word) { return __popc(word); }

/// 32 for a word of 0.
PW_INLINE int leading_zeros(u32 word) { return __clz(static_cast<int>(word)); }

/// If one argument is NaN, the other.
PW_INLINE float max(float a, float b) { return fmaxf(a, b); }

/// max(x, 0), but NaN stays NaN.
PW_INLINE float relu(float x) {
  float y;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(y) : "f"(x));
  return y;
}

/// a * b, held to the range from 0 to 1. NaN gives 0. Subnormal numbers are kept.
PW_INLINE float multiply_saturated(float a, float b) {
  float product;
  asm("mul.sat.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
  return product;
}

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

PW_INLINE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// For x from -pi to pi, like `cos`.
PW_INLINE float sin(float x) {
  float y;
  asm("sin.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

PW_INLINE float cos(float x) {
  float y;
  asm("cos.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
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

/// The lower (0) or upper (1) number of a pair of fp16.
template <int kHalf>
PW_INLINE float float_from_f16(u32 pair) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(pair >> (16 * kHalf))));
  return value;
}

// Arithmetic on pairs of a 16-bit type, rounded once, to nearest even. Subnormal numbers are kept.

/// a * b + c.
template <Element kType>
PW_INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
  static_assert(element_bytes(kType) == 2);
  u32 result;
  if constexpr (kType == Element::kF16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

/// Adding -0 changes nothing, and sm_80 has no plain product of bf16.
template <Element kType>
PW_INLINE u32 multiply_pairs(u32 a, u32 b) {
  return fma_pairs<kType>(a, b, 0x80008000U);
}

/// a - b.
template <Element kType>
PW_INLINE u32 subtract_pairs(u32 a, u32 b) {
  u32 result;
  if constexpr (kType == Element::kF16) {
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else if constexpr (kType == Element::kBF16 && PW_FEATURE_ARCH >= 90) {
    asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    result = fma_pairs<kType>(b, 0xBF80BF80U, a);  // The constant is a pair of -1.
  }
  return result;
}

/// Byte i of the result is the byte of (b, a) that nibble i of `selector` names: 0 to 3 in `a`, 4
/// to 7 in `b`. With 8 added, it is that byte's top bit eight times.
PW_INLINE u32 permute_bytes(u32 a, u32 b, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(selector));
  return bytes;
}

#if PW_FEATURE_ARCH >= 89

/// The lower (0) or upper (1) two of a word's four e4m3 numbers as a pair of fp16, exactly.
template <int kHalf>
PW_INLINE u32 f16_pair_from_e4m3(u32 word) {
  u32 pair;  // Splitting the word here, not by a shift, lets one instruction do it all.
  asm("{\n.reg .b16 half0, half1;\nmov.b32 {half0, half1}, %1;\ncvt.rn.f16x2.e4m3x2 %0, half%2;\n}"
      : "=r"(pair)
      : "r"(word), "n"(kHalf));
  return pair;
}

/// Rounds two numbers to an FP8 type, to nearest even. Larger ones, infinities too, become the
/// largest finite number, and NaN becomes 0x7F. `low` takes the lower byte.
template <Element kType>
PW_INLINE u16 pack_fp8(float low, float high) {
  static_assert(is_fp8(kType));
  u16 bytes;
  if constexpr (kType == Element::kE4M3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  }
  return bytes;
}

#endif

}  // namespace pagewarp::ptx
