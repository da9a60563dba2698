// Sums and maxima of floats over adjacent lanes of a warp.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"

namespace pagewarp {

struct Sum {
  PW_INLINE float operator()(float a, float b) const { return a + b; }
};

struct Max {
  PW_INLINE float operator()(float a, float b) const { return ptx::max(a, b); }
};

/// Over each `kLanes` adjacent lanes, with the same bits in all of them. The whole warp calls it.
template <int kLanes, class Combine>
PW_INLINE float reduce_lanes(float value, Combine combine) {
  PW_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) {
    value = combine(value, ptx::shuffle_xor(value, mask));
  }
  return value;
}

}  // namespace pagewarp
