// The arithmetic of computed scales and of INT8. Host and device share it.
#pragma once

#include "device/types.h"
#include "kv_cache/kernels/problem.h"
#include "kv_cache/kernels/quantise.h"
#include "layers/kernels/problem.h"

namespace pagewarp::layers {

/// The bits of a computed scale, from those of `kv_cache::fitting_scale`.
constexpr u32 rounded_scale_bits(u32 bits, bool power_of_two) {
  return power_of_two ? kv_cache::power_of_two_above(bits) : bits;
}

/// A float whose lowest byte is the nearest int8, ties to even. NaN gives 0.
constexpr float with_int8_in_low_byte(float value) {
  constexpr float kRounder = 0x1.8p23F;  // Its last place is 1.
  return (value == value ? clamp(value, -128.0F, 127.0F) : 0) + kRounder;
}

}  // namespace pagewarp::layers
