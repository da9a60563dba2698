// A running block: its threads, its shared memory and the state of each kind of instruction.
#pragma once

#include <array>
#include <vector>

#include "instructions/cp_async.h"
#include "instructions/mbarrier.h"
#include "instructions/thread.h"
#include "instructions/tma.h"
#include "instructions/wgmma.h"
#include "machine/launch.h"
#include "machine/scheduler.h"
#include "machine/shared_memory.h"

namespace pagewarp::sim {

/// The values of PW_FEATURE_ARCH that have an instruction.
enum class Needs { kAnyArch, kSm90OrLater, kSm90Only };

class Cluster;

struct Block {
  Block(const Launch& of_launch, Cluster& of_cluster, int block_index, GlobalMemory& global_memory,
        const InFlight& earlier, Random& choices);

  /// Runs one warp for a while, if any can run. Throws Fault if the block breaks a rule.
  bool take_turn();

  /// Finishes some asynchronous work, and says whether it did. If `stuck`, no thread can run.
  bool advance(bool stuck);

  [[nodiscard]] bool has_ended() const { return scheduler.live_threads() == 0; }

  /// The block whose thread is calling.
  static Block& current() { return *current_; }

  /// The same, at the start of an instruction that can fail or wait.
  static Block& enter(const char* instruction, Site site, Needs needs = Needs::kAnyArch) {
    Thread& thread = current_->thread();
    thread.instruction = instruction;
    thread.site = site;
    if (needs != Needs::kAnyArch) current_->check_arch(needs);
    return *current_;
  }

  [[nodiscard]] Thread& thread() const { return scheduler.current(); }

  /// Throws Fault unless the running thread may touch these bytes now.
  void check_global(Access access, const void* address, int bytes, int alignment);

  const Launch& launch;
  Cluster& cluster;
  const int index;
  Random& random;
  Scheduler scheduler;
  SharedMemory shared;

  bool has_waited = false;            ///< A thread has waited for the previous kernel.
  bool let_next_start_early = false;  ///< Before that wait.
  std::array<Barrier, kBarriers> barriers{};
  Barrier cluster_barrier;  ///< The cluster keeps its count.
  RegisterPool registers;
  bool eager;  ///< Copies may land before any thread needs them.
  CopyUnit copies;
  std::vector<Mbarrier> mbarriers;
  TmaUnit tma;
  std::vector<Warpgroup> warpgroups;

 private:
  void check_arch(Needs needs) const;
  void check_overlap(const u32* first_writer, const u32* last_writer) const;

  static inline Block* current_ = nullptr;
  GlobalMemory& global_;
  const InFlight& in_flight_;
};

}  // namespace pagewarp::sim
