// Clusters (sm_90): adjacent blocks that run at once and can reach each other's shared memory.
//
// A block's rank is its index modulo the cluster's size. It must initialise its barriers before
// another touches them, and must not end while another still may. Its shared addresses have
// its rank in bits 24 and up, which spill into the leading offset of a descriptor unless cleared.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/types.h"

namespace pagewarp::ptx {

/// Waits for every thread of the cluster that has not ended.
PW_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
}

/// One arrival at the barrier that has this address in the block of that rank, which may be this
/// block. It publishes no stores to another block.
PW_INLINE void mbarrier_arrive_in(int rank, SharedAddress barrier) {
  asm volatile(
      "{\n"
      ".reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];\n"
      "}" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

/// `tma_load` into each block whose rank's bit is set in `mask`. Each counts the bytes on its own
/// barrier, and may get them before it expects them, though not before that phase has begun.
PW_INLINE void tma_load_multicast(SharedAddress target, const TensorMap& map, int c0, int c1,
                                  int c2, int c3, SharedAddress barrier, u16 mask) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(barrier), "h"(mask)
      : "memory");
}

}  // namespace pagewarp::ptx
