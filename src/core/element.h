// From the public data types to those of kernels.
#pragma once

#include "device/types.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

/// `dtype` is float32, a 16-bit float or an FP8 type.
constexpr Element element_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return Element::kF16;
    case DType::kBFloat16:
      return Element::kBF16;
    case DType::kFloat8E4M3:
      return Element::kE4M3;
    case DType::kFloat8E5M2:
      return Element::kE5M2;
    default:
      return Element::kF32;
  }
}

}  // namespace pagewarp
