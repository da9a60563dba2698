// The blocks that run at once, taking turns. In a launch without clusters, each has one block.
#pragma once

#include <deque>

#include "machine/block.h"

namespace pagewarp::sim {

class Cluster {
 public:
  Cluster(const Launch& launch, int index, GlobalMemory& memory, const InFlight& earlier,
          Random& random);

  /// Throws Fault, which names the block, if one breaks a rule.
  void run();

  [[nodiscard]] const std::deque<Block>& blocks() const { return blocks_; }

  /// Throws Fault if there is no block of this rank, or it has ended.
  Block& live_block(int rank);

  /// Makes the running thread wait for every thread that has not ended.
  void sync(Block& block);

 private:
  /// Tries each block that has not ended, the favoured one first, until `action` returns true.
  template <class Action>
  bool in_any_block(const Action& action);

  [[nodiscard]] int live_threads() const;
  bool release_if_complete();
  [[noreturn]] void report_deadlock() const;

  Random& random_;
  std::deque<Block> blocks_;
  int favoured_ = 0;
  int turns_per_favour_ = 1;  ///< On average.
  int arrived_threads_ = 0;
};

}  // namespace pagewarp::sim
