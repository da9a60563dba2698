// mbarriers. The 8 bytes in shared memory hold only a tag and an index into Block::mbarriers, so a
// barrier that was never initialised, or was overwritten, is found out at its next use.
#pragma once

#include "machine/scheduler.h"
#include "machine/shared_memory.h"

namespace pagewarp::sim {

struct Block;

struct Mbarrier {
  i64 offset = 0;  ///< In dynamic shared memory.
  int arrivals = 0;
  int pending_arrivals = 0;
  int pending_bytes = 0;  ///< Negative while bytes have landed that nobody has announced.
  u32 phase = 0;
  u32 seen_phase = 0;  ///< Its `phase` when a wait last returned.
  FenceTime fence = 0;
  WaitList waiters{};
};

/// The index of the barrier at an address. Throws Fault if there is none.
int find_mbarrier(Block& block, u32 address);

/// Counts one arrival. Throws Fault if the phase lacks none.
void complete_arrival(Block& block, int barrier_index);

/// Counts bytes that have landed.
void complete_bytes(Block& block, int barrier_index, int bytes);

}  // namespace pagewarp::sim
