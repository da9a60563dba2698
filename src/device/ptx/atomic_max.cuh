// The largest of many blocks' numbers.
#pragma once

#include "device/types.h"

namespace pagewarp::ptx {

PW_INLINE void atomic_max_global(u32* address, u32 value) {
  asm volatile("red.relaxed.gpu.global.max.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

}  // namespace pagewarp::ptx
