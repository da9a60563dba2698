// Unsigned keys that are ordered as the numbers they stand for, with -0 equal to +0 and NaN below
// -inf. A key is as wide as its number, which is a float32, an fp16 or a bf16.
#pragma once

#include "device/types.h"

namespace pagewarp {

constexpr u32 kNoKey = 0;  ///< Of a place that holds no number.
constexpr u32 kNanKey = 1;

template <Element kType>
struct OrderKey {
  static constexpr u32 kSign = 1U << ((8 * element_bytes(kType)) - 1);
  static constexpr u32 kInfinityBits =
      kType == Element::kF32 ? 0x7F800000 : (kType == Element::kBF16 ? 0x7F80 : 0x7C00);
  static constexpr u32 kLowest = kSign - kInfinityBits;   ///< Of -inf.
  static constexpr u32 kHighest = kSign + kInfinityBits;  ///< Of +inf.

  static constexpr u32 of(u32 bits) {
    const u32 magnitude = bits & (kSign - 1);
    const u32 key = bits >= kSign ? kSign - magnitude : kSign + magnitude;
    return magnitude > kInfinityBits ? kNanKey : key;
  }

  /// The bits of the number, for a key from kLowest to kHighest.
  static constexpr u32 bits(u32 key) { return key >= kSign ? key - kSign : kSign + (kSign - key); }
};

}  // namespace pagewarp
