// The simulator's model of src/device/ptx/bits.cuh.
#pragma once

#include "device/types.h"

namespace pagewarp::ptx {

PW_INLINE u32 blend_bits(u32 mask, u32 set, u32 clear) { return (set & mask) | (clear & ~mask); }

}  // namespace pagewarp::ptx
