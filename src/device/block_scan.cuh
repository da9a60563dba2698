// Arrays in shared memory, and prefix scans over all the threads of a block.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp {

template <class T>
struct SharedArray {
  ptx::SharedAddress base;

  [[nodiscard]] PW_INLINE ptx::SharedAddress address(int i) const {
    return base + (i * static_cast<int>(sizeof(T)));
  }
  PW_INLINE T operator[](int i) const { return ptx::load_shared<T>(address(i)); }
  PW_INLINE void set(int i, T value) const { ptx::store_shared(address(i), value); }
};

template <class T>
struct Prefix {
  T before;  ///< Over the threads of lower index.
  T total;
};

/// Every thread of the block calls each scan. A scan is also a block-wide barrier.
template <int kThreads>
class BlockScan {
 public:
  static constexpr int kSharedBytes = 2 * 32 * 8;

  explicit PW_INLINE BlockScan(ptx::SharedAddress scratch) : scratch_(scratch) {}

  template <class T>
  PW_INLINE Prefix<T> sum(T value) {
    return scan(value, [](T a, T b) { return a + b; });
  }

  /// For values of at least 0.
  template <class T>
  PW_INLINE Prefix<T> max(T value) {
    return scan(value, [](T a, T b) { return greater(a, b); });
  }

 private:
  static constexpr int kWarps = kThreads / 32;

  template <int kLanes, class T, class Combine>
  static PW_INLINE T scan_lanes(T value, Combine combine) {
    PW_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const T below = ptx::shuffle_up(value, distance);
      if (lane_index() >= distance) value = combine(below, value);
    }
    return value;
  }

  template <class T, class Combine>
  PW_INLINE Prefix<T> scan(T value, Combine combine) {
    // Scans use two buffers in turn, so one barrier a scan keeps writers off what is being read.
    half_ ^= kSharedBytes / 2;
    const SharedArray<T> warp_totals{scratch_ + half_};
    const int lane = lane_index();
    const int warp = ptx::thread_index() >> 5;

    const T through_lane = scan_lanes<32>(value, combine);
    const T before_lane = ptx::shuffle_up(through_lane, 1);
    if (lane == 31) warp_totals.set(warp, through_lane);
    ptx::sync_block();
    const T through_warp = scan_lanes<kWarps>(lane < kWarps ? warp_totals[lane] : T{}, combine);
    const T before_warp = ptx::shuffle(through_warp, greater(warp - 1, 0));
    return {combine(warp > 0 ? before_warp : T{}, lane > 0 ? before_lane : T{}),
            ptx::shuffle(through_warp, kWarps - 1)};
  }

  ptx::SharedAddress scratch_;
  u32 half_ = 0;
};

}  // namespace pagewarp
