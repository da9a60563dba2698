// A block's tasks in shared memory. A few lanes plan them, a batch at a time.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "mla/kernels/task.cuh"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

/// A ring of two batches. A task has at least two loads, so at most a batch is in use at once.
/// One with no rows is run like any other: it takes one step, and touches no global memory.
class Tasks {
 public:
  static constexpr int kBatch = 4;
  static constexpr int kBytes = 2 * kBatch * sizeof(Task);

  explicit PW_INLINE Tasks(ptx::SharedAddress base) : base_(base) {}

  /// A task with no steps follows the block's last.
  PW_INLINE Task operator[](int number) const { return ptx::load_shared<Task>(address(number)); }

  /// Writes the batch that starts with task `first`. Each lane below kBatch calls it.
  PW_INLINE void plan(const RunArgs& args, int first) const {
    const int team = args.team_size.quotient(ptx::block_index());
    const Stretch stretch = Stretch::of(args, team);
    int group = first == 0 ? stretch.first_group(team)
                           : stretch.group_after((*this)[first - 1].group, args.teams);
    PW_UNROLL
    for (int i = 1; i < kBatch; ++i) {
      if (i <= lane_index()) group = stretch.group_after(group, args.teams);
    }
    ptx::store_shared(address(first + lane_index()),
                      group < stretch.end_group() ? Task::of(args, stretch, group) : Task{});
  }

 private:
  [[nodiscard]] PW_INLINE ptx::SharedAddress address(int number) const {
    return base_ + ((number & ((2 * kBatch) - 1)) * sizeof(Task));
  }

  ptx::SharedAddress base_;
};

}  // namespace pagewarp::mla
