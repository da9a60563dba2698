// cp.async. A copy poisons its target when it is issued, and lands at the wait that covers it. An
// arrival that follows copies is made as late as a TMA copy lands, and lands them first.
#pragma once

#include <vector>

#include "machine/shared_memory.h"
#include "sim/calls.h"

namespace pagewarp::sim {

struct Block;

struct CopyQueue {
  struct Copy {
    Chunk data;
    u32 target;
    int bytes;
    int group;
  };

  std::vector<Copy> copies;  ///< Those that have not landed, oldest first.
  int landed = 0;
  int committed_groups = 0;
};

struct CopyUnit {
  struct Arrival {
    int thread;
    int copies;  ///< That the thread had started.
    int barrier_index;
    Site site;
  };

  explicit CopyUnit(int threads) : queues(threads) {}

  /// Makes some of the pending arrivals, and says whether it made any.
  bool advance(Block& block, bool stuck);

  void check_none_pending() const;

  std::vector<CopyQueue> queues;  ///< One for each thread.
  std::vector<Arrival> arrivals;  ///< Oldest first.
};

}  // namespace pagewarp::sim
