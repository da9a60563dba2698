// The simulator's model of src/device/ptx/mbarrier.cuh.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "sim/calls.h"

namespace pagewarp::ptx {

inline void mbarrier_init(SharedAddress barrier, int arrivals, PW_SITE) {
  sim::mbarrier_init(barrier, arrivals, site);
}

inline void fence_mbarrier_init(PW_SITE) { sim::fence_mbarrier_init(site); }

inline void mbarrier_arrive(SharedAddress barrier, PW_SITE) {
  sim::mbarrier_arrive(barrier, 0, site);
}

inline void mbarrier_arrive_expecting(SharedAddress barrier, int bytes, PW_SITE) {
  sim::mbarrier_arrive(barrier, bytes, site);
}

inline void mbarrier_arrive_after_copies(SharedAddress barrier, PW_SITE) {
  sim::mbarrier_arrive_after_copies(barrier, site);
}

inline void mbarrier_wait(SharedAddress barrier, u32 parity, PW_SITE) {
  sim::mbarrier_wait(barrier, parity, site);
}

inline void mbarrier_complete(SharedAddress barrier, u32 parity, PW_SITE) {
  sim::mbarrier_arrive(barrier, 0, site);
  sim::mbarrier_wait(barrier, parity, site);
}

inline void fence_async_proxy(PW_SITE) { sim::fence_async_proxy(site); }

}  // namespace pagewarp::ptx
