// How keys and values are stored: the order of their axes, and the scales of quantised data.
#pragma once

#include <cstdint>

#include "pagewarp/tensor.h"

namespace pagewarp {

/// The order of the token and head axes of `k` and `v`. Addresses come from the strides.
enum class KvLayout : std::uint8_t { kNHD, kHND };

/// real = stored * `value` * the row's entry of `tensor`, if that is given. Scales are positive.
///
/// `tensor` is float32, on the device of the data, with any strides. It has one element, or is
/// [heads], or has the shape of the data without its last axis, where the heads may be 1.
struct Scale {
  float value = 1;
  TensorView tensor;
};

}  // namespace pagewarp
