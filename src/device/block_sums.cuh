// Prefix sums of ints over a block whose size is chosen at launch.
#pragma once

#include "device/block_scan.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp {

/// The sum over this lane and those below it, in the first `kLanes` lanes.
template <int kLanes = 32, class T>
PW_INLINE T sum_through_lane(T value) {
  PW_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T below = ptx::shuffle_up(value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

class BlockSums {
 public:
  static constexpr int kSharedBytes = 2 * 32 * 4;

  PW_INLINE BlockSums(ptx::SharedAddress scratch, int threads)
      : scratch_(scratch), threads_(threads) {}

  [[nodiscard]] PW_INLINE int threads() const { return threads_; }

  /// Every thread of the block calls it. It is also a block-wide barrier.
  template <class T>
  PW_INLINE Prefix<T> scan(T value) {
    static_assert(sizeof(T) == 4);
    // Scans use two buffers in turn, so one barrier a scan keeps writers off what is being read.
    half_ ^= kSharedBytes / 2;
    const SharedArray<T> warp_totals{scratch_ + half_};
    const int lane = lane_index();
    const int warp = ptx::thread_index() >> 5;
    const T through_lane = sum_through_lane(value);
    if (lane == 31) warp_totals.set(warp, through_lane);
    ptx::sync_block();
    const int total = lane * 32 < threads_ ? static_cast<int>(warp_totals[lane]) : 0;
    return {static_cast<T>(ptx::sum_of_lanes(lane < warp ? total : 0)) + through_lane - value,
            static_cast<T>(ptx::sum_of_lanes(total))};
  }

 private:
  ptx::SharedAddress scratch_;
  int threads_;
  u32 half_ = 0;
};

}  // namespace pagewarp
