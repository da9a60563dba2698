// Stores to the shared memory of a block of the cluster (sm_90), which that block's mbarrier counts
// as it counts the bytes of TMA. They need no fence, which is most of the cost of `sync_cluster`.
//
// Addresses are where the data and the barrier lie in this block.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/types.h"

namespace pagewarp::ptx {

/// `sync_cluster`, but it orders nothing other than what `fence_mbarrier_init` published.
PW_INLINE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

PW_INLINE SharedAddress address_in(int rank, SharedAddress address) {
  SharedAddress remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

PW_INLINE void send_to(int rank, SharedAddress target, u32 word, SharedAddress barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          address_in(rank, target)),
      "r"(word), "r"(address_in(rank, barrier))
      : "memory");
}

PW_INLINE void send_to(int rank, SharedAddress target, Vector<u32, 4> words,
                       SharedAddress barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address_in(rank, target)),
      "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]),
      "r"(address_in(rank, barrier))
      : "memory");
}

}  // namespace pagewarp::ptx
