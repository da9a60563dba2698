// cp.async. A copy poisons its target when it is issued, and lands at the wait that covers it.
#pragma once

#include <vector>

#include "machine/shared_memory.h"

namespace pagewarp::sim {

/// One thread's unfinished copies, oldest first.
struct CopyQueue {
  struct Copy {
    Chunk data;
    u32 target;
    int bytes;
    int group;
  };

  std::vector<Copy> copies;
  int committed_groups = 0;
};

}  // namespace pagewarp::sim
