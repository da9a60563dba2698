// What a filter adds up over the likelier tokens, and its limit.
#pragma once

#include "device/ptx/math.cuh"
#include "device/types.h"

namespace pagewarp::sampling {

/// Top-k limits the number of likelier tokens, and top-p their share of a total, in units of 2^-31.
struct Measure {
  u32 limit;
  float parts_per_weight;  ///< 0 to count tokens.

  static PW_INLINE Measure count(int k) { return {static_cast<u32>(k), 0}; }
  static PW_INLINE Measure share(float p, float total) {
    return {greater(static_cast<u32>(p * 0x1p31F), 1U), 0x1p31F * ptx::reciprocal(total)};
  }

  [[nodiscard]] PW_INLINE bool counts() const { return parts_per_weight == 0; }
  [[nodiscard]] PW_INLINE u32 of(float weight) const {
    return static_cast<u32>(ptx::fma(weight, parts_per_weight, counts() ? 1.0F : 0.5F));
  }
};

}  // namespace pagewarp::sampling
