// The arithmetic of DeepSeek's cache formats. Host and device share it, and so give the same bytes.
#pragma once

#include "device/types.h"

namespace pagewarp::kv_cache {

/// What a value adds to the largest magnitude of its group. NaN and infinities add nothing, so
/// every scale is finite.
constexpr float finite_magnitude(float value) {
  const float magnitude = value < 0 ? -value : value;
  return magnitude <= 0x1.FFFFFEp127F ? magnitude : 0;
}

// Scales from a group's largest magnitude, before any rounding.

constexpr float mla_scale(float magnitude) { return greater(magnitude / 448, 1e-4F); }

constexpr float indexer_scale(float magnitude, bool fp4) {
  return greater(magnitude, 1e-4F) / (fp4 ? 6.0F : 448.0F);
}

/// From the bits of such a scale to those of the least power of two that is no smaller.
constexpr u32 power_of_two_above(u32 bits) { return (bits + 0x007FFFFFU) & 0x7F800000U; }

/// The UE8M0 byte of a power of two, from its bits.
constexpr u8 ue8m0_code(u32 bits) { return static_cast<u8>(bits >> 23); }

/// The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with ties toward zero. Zero has no sign, and NaN
/// gives it.
constexpr u32 e2m1_code(float value) {
  const float size = value < 0 ? -value : value;
  const auto above = [size](float midpoint) { return size > midpoint ? 1U : 0U; };
  return (value < -0.25F ? 8U : 0U) + above(0.25F) + above(0.75F) + above(1.25F) + above(1.75F) +
         above(2.5F) + above(3.5F) + above(5.0F);
}

}  // namespace pagewarp::kv_cache
