// The activations of a gate, for every kernel that applies one.
#pragma once

#include "device/ptx/math.cuh"
#include "device/types.h"

namespace pagewarp {

/// x * sigmoid(x * slope * ln 2).
PW_INLINE float times_sigmoid(float x, float slope) {
  return x * ptx::reciprocal(1 + ptx::exp2(x * -slope));
}

PW_INLINE float silu(float x) { return times_sigmoid(x, 1.44269504F); }

PW_INLINE float gelu(float x) { return 0.5F * x * (1 + erff(0.707106781F * x)); }

PW_INLINE float gelu_tanh(float x) {
  constexpr float kLinear = 2 * 0.797884561F * 1.44269504F;  // (1 + tanh(u)) / 2 = sigmoid(2 u)
  return times_sigmoid(x, ptx::fma(x * x, 0.044715F * kLinear, kLinear));
}

}  // namespace pagewarp
