// Lanes, warps and quads. A quad is four adjacent lanes; it holds a row of an MMA fragment.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"

namespace pagewarp {

PW_INLINE int lane_index() { return ptx::thread_index() & 31; }

/// The shuffle tells the compiler that the result is the same in every lane.
PW_INLINE int warp_index() { return ptx::shuffle(ptx::thread_index() >> 5, 0); }

PW_INLINE int quad_index() { return lane_index() >> 2; }
PW_INLINE int lane_in_quad() { return ptx::thread_index() & 3; }

PW_INLINE float quad_max(float value) {
  value = ptx::max(value, ptx::shuffle_xor(value, 1));
  return ptx::max(value, ptx::shuffle_xor(value, 2));
}

PW_INLINE float quad_sum(float value) {
  value += ptx::shuffle_xor(value, 1);
  return value + ptx::shuffle_xor(value, 2);
}

PW_INLINE int warp_min(int value) {
  PW_UNROLL
  for (int mask = 1; mask < 32; mask *= 2) value = lesser(value, ptx::shuffle_xor(value, mask));
  return ptx::shuffle(value, 0);
}

/// Word j of lane t of a quad becomes word t of lane j.
PW_INLINE void quad_transpose(Vector<u32, 4>& words) {
  PW_UNROLL
  for (int bit = 1; bit <= 2; ++bit) {
    const bool upper = (lane_in_quad() & bit) != 0;
    PW_UNROLL
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const u32 kept_low = words.at[low];
      const u32 kept_high = words.at[low | bit];
      const u32 received = ptx::shuffle_xor(upper ? kept_low : kept_high, bit);
      words.at[low] = upper ? received : kept_low;
      words.at[low | bit] = upper ? kept_high : received;
    }
  }
}

/// The `load` that code shared with the host takes.
struct LoadGlobal {
  template <class T>
  PW_INLINE T operator()(const T* address) const {
    return ptx::load_global(address);
  }
};

/// A record that a warp loads with one instruction and keeps in one register: a word in each lane.
/// The whole warp calls each member.
template <class T>
class WarpRecord {
 public:
  explicit PW_INLINE WarpRecord(const T* address)
      : word_(ptx::load_global(reinterpret_cast<const u32*>(address) +
                               lesser(lane_index(), kWords - 1))) {}

  PW_INLINE void zero() { word_ = 0; }

  [[nodiscard]] PW_INLINE T get() const {
    union {
      u32 words[kWords];
      T record;
    } both{};
    PW_UNROLL
    for (int i = 0; i < kWords; ++i) both.words[i] = ptx::shuffle(word_, i);
    return both.record;
  }

 private:
  static constexpr int kWords = sizeof(T) / 4;
  static_assert(kWords <= 32);
  u32 word_;
};

}  // namespace pagewarp
