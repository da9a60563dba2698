// One launch of a kernel. Its clusters run one after another, and it has ended when `run` returns.
#pragma once

#include <string>
#include <vector>

#include "machine/global_memory.h"
#include "machine/random.h"
#include "sim/calls.h"

namespace pagewarp::sim {

/// What could still be running on a stream when a dependent launch starts there.
struct InFlight {
  bool anything = true;  ///< A kernel that the simulator has not seen, such as the caller's.
  std::vector<u32> launch_ids;
};

struct Launch {
  std::string name;
  const KernelEntry* kernel = nullptr;
  int device = 0;
  int blocks = 0;
  int cluster = 1;  ///< Blocks in each.
  int threads = 0;
  int shared_bytes = 0;
  bool dependent = false;  ///< It may start before the previous kernel has ended.
  const void* args = nullptr;
  u32 id = 0;  ///< Not 0.
};

/// Throws Fault with the report. It updates `in_flight` for the next launch on the same stream.
void run(const Launch& launch, GlobalMemory& memory, InFlight& in_flight, Random& random);

}  // namespace pagewarp::sim
