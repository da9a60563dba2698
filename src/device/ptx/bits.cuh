// Bitwise instructions that the compiler would otherwise make in two steps.
#pragma once

#include "device/types.h"

namespace pagewarp::ptx {

/// The bits of `set` where `mask` has a 1, and those of `clear` elsewhere.
PW_INLINE u32 blend_bits(u32 mask, u32 set, u32 clear) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(bits) : "r"(set), "r"(mask), "r"(clear));
  return bits;
}

/// (word & mask) | bits.
PW_INLINE u32 and_or(u32 word, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

}  // namespace pagewarp::ptx
