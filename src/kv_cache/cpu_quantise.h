// Quantising on the CPU, for cache writers, layers and experts.
#pragma once

#include <algorithm>
#include <bit>
#include <span>

#include "core/float_formats.h"
#include "kv_cache/kernels/quantise.h"

namespace pagewarp::kv_cache {

inline float largest_finite_magnitude(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, finite_magnitude(value));
  return largest;
}

inline float rounded_scale(float scale, bool to_power_of_two) {
  return to_power_of_two ? std::bit_cast<float>(power_of_two_above(std::bit_cast<u32>(scale)))
                         : scale;
}

/// Divides the values in place, and stores them. A product with the reciprocal would round some
/// ties the other way.
inline void store_scaled(Element type, std::span<float> values, float scale, u8* target) {
  for (float& value : values) value /= scale;
  narrow_row(type, values.data(), static_cast<int>(values.size()), target);
}

}  // namespace pagewarp::kv_cache
