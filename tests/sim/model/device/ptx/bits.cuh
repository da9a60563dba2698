// The simulator's model of src/device/ptx/bits.cuh.
#pragma once

#include "device/types.h"

namespace pagewarp::ptx {

PW_INLINE u32 blend_bits(u32 mask, u32 set, u32 clear) { return (set & mask) | (clear & ~mask); }

PW_INLINE u32 and_or(u32 word, u32 mask, u32 bits) { return (word & mask) | bits; }

}  // namespace pagewarp::ptx
