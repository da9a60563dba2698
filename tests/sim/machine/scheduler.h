// Runs the threads of one block in a seeded order.
//
// Time passes in turns. A turn picks one warp and runs each of its lanes until that lane yields,
// sleeps or ends. Warps are picked by weights that differ widely, so some run far ahead of others.
#pragma once

#include <array>
#include <bit>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "machine/fault.h"
#include "machine/fiber.h"
#include "machine/random.h"

namespace pagewarp::sim {

inline constexpr int kLanes = 32;
inline constexpr u32 kAllLanes = ~0U;
inline constexpr int kMaxWarps = 32;
inline constexpr int kMaxClusterBlocks = 8;
inline constexpr int kWarpgroupThreads = 128;

/// Sleeping threads, as a mask of lanes for each warp.
using WaitList = std::array<u32, kMaxWarps>;

/// Says what a thread waits for. It is called only to report a deadlock.
using Explanation = std::function<std::string()>;

struct Thread {
  int index = 0;
  const char* instruction = "";  ///< The latest one, which is the current one while it sleeps.
  Site site;
  const Explanation* waits_for = nullptr;
  Fiber* fiber = nullptr;

  [[nodiscard]] int warp() const { return static_cast<int>(static_cast<u32>(index) / kLanes); }
  [[nodiscard]] int lane() const { return index & (kLanes - 1); }
};

/// Every lane's operands of a warp-wide instruction.
template <class Operands>
class Lanes {
 public:
  explicit Lanes(std::span<void* const> operands) : operands_(operands) {}
  Operands& operator[](int lane) const { return *static_cast<Operands*>(operands_[lane]); }

 private:
  std::span<void* const> operands_;
};

class Scheduler {
 public:
  /// Every thread runs `body`. Blocks that run at once have different ranks.
  Scheduler(int threads, int rank, Random& random, std::function<void()> body);

  /// Says whether any warp could run. Throws the Fault of a thread.
  bool take_turn();

  /// For when no warp can run. Says whether there was one.
  bool wake_lingering_warp();

  /// What each warp waits for, on a line of its own.
  [[nodiscard]] std::string describe() const;

  [[nodiscard]] int live_threads() const { return live_threads_; }
  [[nodiscard]] int warp_count() const { return static_cast<int>(warps_.size()); }
  [[nodiscard]] int live_warps() const { return live_warps_; }
  void wake(WaitList& list);

  // The rest is called by the running thread.

  [[nodiscard]] Thread& current() const { return *current_; }

  [[gnu::always_inline]] void yield() {
    Fiber& mine = *current_->fiber;
    mine.switch_to(next_in_turn());
  }

  void sleep(WaitList& list, const Explanation& waits_for);

  /// Sleeps for as long as any other warp can run.
  void linger();

  /// Waits for all 32 lanes. The last one calls `execute(Lanes<Operands>)`.
  template <class Operands, class Execute>
  void converge(Operands& mine, const Execute& execute) {
    if (join_warp(&mine)) execute(Lanes<Operands>(turn_warp_->operands));
    yield();
  }

 private:
  struct Warp {
    u32 live = 0;
    u32 runnable = 0;
    u32 converging = 0;
    u32 lingering = 0;
    int weight = 1;
    const char* instruction = nullptr;  ///< Of the lanes that are converging.
    std::array<void*, kLanes> operands{};
  };

  static void thread_main();
  void run_body();
  bool join_warp(void* operands);
  void check_not_diverged() const;
  Fiber& next_in_turn();
  void draw_weights();
  int pick_warp();
  [[nodiscard]] std::string describe_lane(int warp, int lane) const;
  [[nodiscard]] std::string describe_warp(int warp) const;

  Random& random_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  int live_warps_ = 0;
  int live_threads_ = 0;
  std::function<void()> body_;
  std::string report_;

  Fiber host_;
  Thread* current_ = nullptr;
  Warp* turn_warp_ = nullptr;
  Thread* turn_threads_ = nullptr;  ///< Those of `turn_warp_`.
  u32 turn_lanes_ = 0;              ///< Those that have yet to run in this turn.
  bool turn_ascends_ = true;
};

// These two run for each lane of each warp-wide instruction, so they must be inlined.

[[gnu::always_inline]] inline bool Scheduler::join_warp(void* operands) {
  const Thread& thread = *current_;
  Warp& warp = *turn_warp_;
  if (warp.instruction != thread.instruction) {
    if (warp.converging != 0) check_not_diverged();
    warp.instruction = thread.instruction;
  }
  warp.operands[thread.lane()] = operands;
  warp.converging |= 1U << thread.lane();
  if (warp.converging != kAllLanes) {
    warp.runnable &= ~warp.converging;
    return false;
  }
  warp.converging = 0;
  warp.runnable = kAllLanes;
  return true;
}

[[gnu::always_inline]] inline Fiber& Scheduler::next_in_turn() {
  if (turn_lanes_ == 0) return host_;
  const int lane =
      turn_ascends_ ? std::countr_zero(turn_lanes_) : kLanes - 1 - std::countl_zero(turn_lanes_);
  turn_lanes_ &= ~(1U << lane);
  current_ = turn_threads_ + lane;
  return *current_->fiber;
}

}  // namespace pagewarp::sim
