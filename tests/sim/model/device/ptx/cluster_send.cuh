// The simulator's model of src/device/ptx/cluster_send.cuh.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "sim/calls.h"

namespace pagewarp::ptx {

inline void meet_cluster(PW_SITE) { sim::sync_cluster(site); }

inline void send_to(int rank, SharedAddress target, u32 word, SharedAddress barrier, PW_SITE) {
  sim::send_to(rank, target, &word, sizeof(word), barrier, site);
}

inline void send_to(int rank, SharedAddress target, Vector<u32, 4> words, SharedAddress barrier,
                    PW_SITE) {
  sim::send_to(rank, target, &words, sizeof(words), barrier, site);
}

}  // namespace pagewarp::ptx
