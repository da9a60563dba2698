// A ring of tiles between the warps that fill them and the warps that read them (sm_90).
//
// Each stage has a `full` barrier, at which every filling warp arrives once, and an `empty` one,
// at which every reading warp arrives once. Each warp keeps its own copy of the ring, and all
// must go through the same number of stages.
#pragma once

#include "device/arriving_lanes.h"
#include "device/ptx/cluster.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "device/warp_arrival.cuh"

namespace pagewarp {

template <class StageTile, int kStages>
class Ring {
 public:
  static constexpr int kTileBytes = kStages * StageTile::kBytes;
  static constexpr int kBarrierBytes = kStages * 16;

  PW_INLINE Ring(ptx::SharedAddress tiles, ptx::SharedAddress barriers)
      : tiles_(tiles), barriers_(barriers) {}

  /// One thread calls this, before a block-wide barrier.
  PW_INLINE void initialize(int filling_warps, int reading_warps, int copying_threads = 0) const {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::mbarrier_init(barriers_ + (stage * 16),
                         (filling_warps * kArrivingLanes) + copying_threads);
      ptx::mbarrier_init(barriers_ + (stage * 16) + 8, reading_warps * kArrivingLanes);
    }
  }

  [[nodiscard]] PW_INLINE int stage() const { return stage_; }
  [[nodiscard]] PW_INLINE StageTile tile() const { return {tiles_ + (stage_ * StageTile::kBytes)}; }

  PW_INLINE void wait_until_empty() const { ptx::mbarrier_wait(empty_barrier(), parity_ ^ 1); }

  /// Hands over what this warp has stored, or has finished copying, to wgmma.
  PW_INLINE void publish() {
    ptx::fence_async_proxy();
    ptx::sync_warp();
    arrive_as_warp(full_barrier());
    advance();
  }

  /// Promises `bytes` of TMA from this warp, and returns the barrier that they must complete on.
  PW_INLINE ptx::SharedAddress publish_after(int bytes) {
    const ptx::SharedAddress barrier = full_barrier();
    if (lane_index() == 0) ptx::mbarrier_arrive_expecting(barrier, bytes);
    if (kArrivingLanes > 1 && lane_index() > 0) arrive_as_warp(barrier);
    ptx::sync_warp();
    advance();
    return barrier;
  }

  /// Each lane arrives once its copies by cp.async have landed, as one of the `copying_threads`.
  PW_INLINE void publish_after_copies() {
    ptx::mbarrier_arrive_after_copies(full_barrier());
    advance();
  }

  PW_INLINE void wait_until_full() const { ptx::mbarrier_wait(full_barrier(), parity_); }

  /// Call this straight after a warp-wide instruction that ended the last read of the tile.
  PW_INLINE void release() {
    arrive_as_warp(empty_barrier());
    advance();
  }

  /// The same for a stage that all `kBlocks` blocks of a cluster fill for each other.
  template <int kBlocks>
  PW_INLINE void release_in_cluster() {
    if constexpr (kBlocks == 1) {
      release();
    } else {
      PW_UNROLL
      for (int i = 0; i < kArrivingLanes; ++i) {
        if (lane_index() < kBlocks) ptx::mbarrier_arrive_in(lane_index(), empty_barrier());
      }
      advance();
    }
  }

  PW_INLINE void advance() {
    const bool wraps = stage_ == kStages - 1;
    stage_ = wraps ? 0 : stage_ + 1;
    parity_ ^= wraps ? 1 : 0;
  }

 private:
  [[nodiscard]] PW_INLINE ptx::SharedAddress full_barrier() const {
    return barriers_ + (stage_ * 16);
  }
  [[nodiscard]] PW_INLINE ptx::SharedAddress empty_barrier() const { return full_barrier() + 8; }

  ptx::SharedAddress tiles_;
  ptx::SharedAddress barriers_;
  int stage_ = 0;
  u32 parity_ = 0;
};

}  // namespace pagewarp
