// The simulator's model of src/device/ptx/math.cuh.
#pragma once

#include "device/types.h"
#include "sim/calls.h"

namespace pagewarp::sim {

inline float flush_subnormal(float x) {
  return __builtin_fabsf(x) < __FLT_MIN__ ? __builtin_copysignf(0.0F, x) : x;
}

/// The hardware first rounds an angle to a float number of turns, so a large one loses accuracy.
inline double rounded_angle(float x) {
  constexpr double kTurn = 6.283185307179586;
  return kTurn * (flush_subnormal(x) * static_cast<float>(1 / kTurn));
}

inline u32 select_byte(u64 bytes, u32 nibble) {
  const u32 byte = bytes >> (8 * (nibble & 7)) & 0xFF;
  return (nibble & 8) != 0 ? (byte >> 7) * 0xFF : byte;
}

}  // namespace pagewarp::sim

namespace pagewarp::ptx {

inline float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline int count_bits(u32 word) { return __builtin_popcount(word); }
inline int leading_zeros(u32 word) { return word == 0 ? 32 : __builtin_clz(word); }

inline float relu(float x) { return x <= 0 ? 0.0F : x; }

inline float multiply_saturated(float a, float b) { return a * b > 0 ? lesser(a * b, 1.0F) : 0.0F; }

inline float max(float a, float b) {
  if (a == b) return float_from_bits(bits_of(a) & bits_of(b));  // +0 is above -0.
  return a > b || __builtin_isnan(b) ? a : b;
}

inline float exp2(float x) { return sim::flush_subnormal(__builtin_exp2f(x)); }
inline float log2(float x) { return __builtin_log2f(sim::flush_subnormal(x)); }
inline float reciprocal(float x) { return sim::flush_subnormal(1.0F / sim::flush_subnormal(x)); }
inline float tanh(float x) { return __builtin_tanhf(x); }
inline float sin(float x) { return static_cast<float>(__builtin_sin(sim::rounded_angle(x))); }
inline float cos(float x) { return static_cast<float>(__builtin_cos(sim::rounded_angle(x))); }

template <Element kType>
inline u32 pack(float low, float high) {
  static_assert(element_bytes(kType) == 2);
  return sim::round_pair(kType, low, high);
}

template <int kHalf>
inline float float_from_f16(u32 pair) {
  return sim::value_of(Element::kF16, static_cast<u16>(pair >> (16 * kHalf)));
}

template <Element kType>
inline u32 fma_pairs(u32 a, u32 b, u32 c) {
  static_assert(element_bytes(kType) == 2);
  return sim::fma_pairs(kType, a, b, c);
}

template <Element kType>
inline u32 multiply_pairs(u32 a, u32 b) {
  return fma_pairs<kType>(a, b, 0x80008000U);
}

template <Element kType>
inline u32 subtract_pairs(u32 a, u32 b) {
  return fma_pairs<kType>(b, kType == Element::kF16 ? 0xBC00BC00U : 0xBF80BF80U, a);
}

inline u32 permute_bytes(u32 a, u32 b, u32 selector) {
  const u64 bytes = u64{b} << 32 | a;
  return sim::select_byte(bytes, selector) | sim::select_byte(bytes, selector >> 4) << 8 |
         sim::select_byte(bytes, selector >> 8) << 16 |
         sim::select_byte(bytes, selector >> 12) << 24;
}

#if PW_FEATURE_ARCH >= 89

template <int kHalf>
inline u32 f16_pair_from_e4m3(u32 word) {
  const auto bytes = static_cast<u16>(word >> (16 * kHalf));
  return pack<Element::kF16>(sim::value_of(Element::kE4M3, bytes & 0xFF),
                             sim::value_of(Element::kE4M3, bytes >> 8));
}

template <Element kType>
inline u16 pack_fp8(float low, float high) {
  static_assert(is_fp8(kType));
  return static_cast<u16>(sim::round_pair(kType, low, high));
}

#endif

}  // namespace pagewarp::ptx
