// A split's sums travel as words: the bits of a float, or for kI8 those of an int.
#pragma once

#include "device/ptx/math.cuh"
#include "device/types.h"

namespace pagewarp::gemm {

template <bool kIsInteger>
struct SumType {
  using Type = float;
};
template <>
struct SumType<true> {
  using Type = int;
};

PW_INLINE u32 bits_of_sum(float sum) { return ptx::bits_of(sum); }
PW_INLINE u32 bits_of_sum(int sum) { return static_cast<u32>(sum); }

PW_INLINE void add_bits(float& sum, u32 bits) { sum += ptx::float_from_bits(bits); }
PW_INLINE void add_bits(int& sum, u32 bits) { sum += static_cast<int>(bits); }

}  // namespace pagewarp::gemm
