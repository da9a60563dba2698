// The simulator's model of src/device/ptx/math.cuh.
#pragma once

#include "device/types.h"
#include "sim/calls.h"

namespace pagewarp::sim {

inline float flush_subnormal(float x) {
  return __builtin_fabsf(x) < __FLT_MIN__ ? __builtin_copysignf(0.0F, x) : x;
}

}  // namespace pagewarp::sim

namespace pagewarp::ptx {

inline float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline float max(float a, float b) {
  if (a == b) return float_from_bits(bits_of(a) & bits_of(b));  // +0 is above -0.
  return a > b || __builtin_isnan(b) ? a : b;
}

inline float exp2(float x) { return sim::flush_subnormal(__builtin_exp2f(x)); }
inline float log2(float x) { return __builtin_log2f(sim::flush_subnormal(x)); }
inline float reciprocal(float x) { return sim::flush_subnormal(1.0F / sim::flush_subnormal(x)); }

template <Element kType>
inline u32 pack(float low, float high) {
  static_assert(element_bytes(kType) == 2);
  return u32{sim::round_to(kType, low)} | u32{sim::round_to(kType, high)} << 16;
}

}  // namespace pagewarp::ptx
