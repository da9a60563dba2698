// A loop over the bits of a mask.
#pragma once

#include "device/ptx/math.cuh"
#include "device/types.h"

namespace pagewarp {

/// Calls `visit(i)` for each bit that is set, from the highest down.
template <class Visit>
PW_INLINE void for_each_bit(u32 mask, Visit visit) {
  PW_NO_UNROLL
  while (mask != 0) {
    const int i = 31 - ptx::leading_zeros(mask);
    mask ^= 1U << i;
    visit(i);
  }
}

}  // namespace pagewarp
