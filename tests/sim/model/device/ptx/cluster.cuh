// The simulator's model of src/device/ptx/cluster.cuh.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "sim/calls.h"

namespace pagewarp::ptx {

inline void sync_cluster(PW_SITE) { sim::sync_cluster(site); }

inline void mbarrier_arrive_in(int rank, SharedAddress barrier, PW_SITE) {
  sim::mbarrier_arrive_in(rank, barrier, site);
}

inline void tma_load_multicast(SharedAddress target, const TensorMap& map, int c0, int c1, int c2,
                               int c3, SharedAddress barrier, u16 mask, PW_SITE) {
  const int coordinates[] = {c0, c1, c2, c3};
  sim::tma_load_multicast(target, map, coordinates, 4, barrier, mask, site);
}

}  // namespace pagewarp::ptx
