// wgmma. Threads issue a product without meeting. Once all 128 have, the first to pass a wait that
// covers it checks that the operands are as they were, and updates every thread's accumulator.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "instructions/descriptor.h"
#include "machine/scheduler.h"

namespace pagewarp::sim {

struct Block;

struct WgmmaProduct {
  /// One thread's registers. The pointers lead into its stack.
  struct Registers {
    void* d;
    const u32* a;
    std::array<u32, 4> a_at_issue;
    const u32* positions;
    u32 positions_at_issue;
  };

  WgmmaForm form{};
  Site site;
  int issued_threads = 0;
  std::array<Registers, kWarpgroupThreads> registers{};
  SharedOperand a;
  SharedOperand b;
};

struct Warpgroup {
  struct Member {
    bool has_fenced = false;
    int issued = 0;
    std::vector<int> group_ends;  ///< `issued` at each commit.
  };

  explicit Warpgroup(Random& random) : eager(random.one_in(4)) {}

  bool eager;  ///< Otherwise its waits last for as long as another warp can run.
  int finished = 0;
  std::deque<WgmmaProduct> pending;
  std::array<Member, kWarpgroupThreads> members;
  WaitList waiters{};
};

/// For a thread that is about to end.
void check_no_wgmma_pending(Block& block);

}  // namespace pagewarp::sim
