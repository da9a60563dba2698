// The state behind block-wide barriers and setmaxnreg.
#pragma once

#include <vector>

#include "machine/scheduler.h"
#include "machine/shared_memory.h"

namespace pagewarp::sim {

struct Block;

inline constexpr int kBarriers = 16;

/// Barrier 0 is sync_block's. Hardware counts whole warps, and so does this.
struct Barrier {
  int expected_threads = 0;
  int arrived_threads = 0;
  int round = 0;
  bool all_so_far = true;  ///< Of the votes in `all_at_barrier`.
  bool all_of_last_round = true;
  FenceTime fence = 0;
  WaitList waiters{};
};

/// Warps that have ended count as arrived at sync_block. Returns whether it was complete.
bool release_block_barrier_if_complete(Block& block);

struct RegisterPool {
  RegisterPool(const KernelEntry& kernel, int warps);
  void check_warpgroups_agree() const;

  std::vector<int> of_warp;  ///< For each of its threads.
  int spare = 0;             ///< Summed over warps.
  WaitList waiters{};
};

}  // namespace pagewarp::sim
