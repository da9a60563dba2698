// A warp's arrival at an mbarrier (sm_90).
#pragma once

#include "device/arriving_lanes.h"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp {

/// Counts as kArrivingLanes arrivals. The warp has just met, if it is handing anything over.
PW_INLINE void arrive_as_warp(ptx::SharedAddress barrier, int lane = lane_index()) {
  if (static_cast<u32>(lane) < kArrivingLanes) ptx::mbarrier_arrive(barrier);
}

}  // namespace pagewarp
