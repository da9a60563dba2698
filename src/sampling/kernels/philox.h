// The counter-based generator Philox4x32-10 (Salmon et al., 2011), for the host and the device.
#pragma once

#include "device/types.h"

namespace pagewarp::sampling {

/// The random numbers of one draw.
struct RandomStream {
  u64 seed;
  u64 offset;
  u32 place;

  /// A fraction in units of 2^-64. The counter's top bit keeps it apart from PyTorch's counters.
  [[nodiscard]] constexpr u64 fraction(int number) const {
    u32 a = static_cast<u32>(offset);
    u32 b = static_cast<u32>(offset >> 32);
    u32 c = place;
    u32 d = 0x80000000U | static_cast<u32>(number);
    for (u32 round = 0; round < 10; ++round) {
      const u64 first = u64{0xD2511F53U} * a;
      const u64 second = u64{0xCD9E8D57U} * c;
      a = static_cast<u32>(second >> 32) ^ b ^ (static_cast<u32>(seed) + (round * 0x9E3779B9U));
      c = static_cast<u32>(first >> 32) ^ d ^
          (static_cast<u32>(seed >> 32) + (round * 0xBB67AE85U));
      b = static_cast<u32>(second);
      d = static_cast<u32>(first);
    }
    return (u64{a} << 32) | b;
  }
};

/// `fraction * total`, rounded down by less than 3. It is below any positive `total`.
constexpr u64 share_of(u64 fraction, u64 total) {
  constexpr u64 kLow = 0xFFFFFFFF;
  return ((fraction >> 32) * (total >> 32)) + (((fraction >> 32) * (total & kLow)) >> 32) +
         (((fraction & kLow) * (total >> 32)) >> 32);
}

}  // namespace pagewarp::sampling
