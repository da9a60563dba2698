// The sequence of loads that a block's stages see. One thread plans it, a few loads ahead.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "mla/kernels/hopper_args.h"
#include "mla/kernels/task.cuh"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

/// What a load is, in a byte. Those before the first are nothing at all.
struct LoadKind {
  enum : u32 {
    kQueries = 1,
    kKeys = 2,
    kEnd = 4,    ///< Nothing to load: the block has no more tasks.
    kFirst = 8,  ///< Of a task's steps.
    kLast = 16,
    kBoxed = 32,  ///< Keys that come by TMA.
    kTask = 64,   ///< The top two bits count tasks.
  };

  u32 bits;

  [[nodiscard]] PW_INLINE bool is(u32 any) const { return (bits & any) != 0; }
  [[nodiscard]] PW_INLINE u32 task() const { return bits & (3 * kTask); }
};

struct alignas(16) Load {
  const int* pages;
  int first_key;
  u32 kind_and_keys;

  [[nodiscard]] PW_INLINE LoadKind kind() const { return {kind_and_keys & 0xFFU}; }

  /// How many are before the task's `kv_len`.
  [[nodiscard]] PW_INLINE int keys() const { return static_cast<int>(kind_and_keys >> 8); }
};

/// The records of the last eight loads. A task has at least two, so they name at most four tasks
/// while they are in use.
class Loads {
 public:
  static constexpr int kLoads = 8;
  static constexpr int kBytes = (kLoads * sizeof(Load)) + (4 * sizeof(Task));

  explicit PW_INLINE Loads(ptx::SharedAddress base) : base_(base) {}

  /// One thread calls this, before a block-wide barrier.
  PW_INLINE void initialize() const {
    for (int i = 0; i < kLoads; ++i) ptx::store_shared(address(i), Vector<u32, 4>{});
  }

  PW_INLINE Load operator[](int number) const { return ptx::load_shared<Load>(address(number)); }

  [[nodiscard]] PW_INLINE Task task_of(LoadKind kind) const {
    return ptx::load_shared<Task>(address(kind));
  }

  /// Writes the record of a load, from that of the one before it.
  PW_INLINE void plan(const HopperArgs& args, int number) const {
    const Load before = (*this)[number - 1];
    Load load = before;
    if (before.kind().is(LoadKind::kEnd)) {
      load = {.kind_and_keys = LoadKind::kEnd};
    } else if (number == 0 || before.kind().is(LoadKind::kLast)) {
      load = start_task(args.run, number == 0, before.kind());
    } else {
      const Task task = task_of(before.kind());
      load.first_key += kStepKeys;
      const int keys = clamp(task.kv_len - load.first_key, 0, kStepKeys);
      load.kind_and_keys =
          (static_cast<u32>(keys) << 8) | before.kind().task() | LoadKind::kKeys |
          (before.kind().is(LoadKind::kQueries) ? LoadKind::kFirst : 0U) |
          (load.first_key == (task.end_step - 1) * kStepKeys ? LoadKind::kLast : 0U) |
          (args.has_maps && keys == kStepKeys ? LoadKind::kBoxed : 0U);
    }
    ptx::store_shared(address(number), load);
  }

 private:
  [[nodiscard]] PW_INLINE ptx::SharedAddress address(int number) const {
    return base_ + ((number & (kLoads - 1)) * sizeof(Load));
  }
  [[nodiscard]] PW_INLINE ptx::SharedAddress address(LoadKind kind) const {
    return base_ + (kLoads * sizeof(Load)) + (kind.task() / LoadKind::kTask * sizeof(Task));
  }

  /// Finds the next task that has rows, and returns the load of its queries.
  [[nodiscard]] PW_INLINE Load start_task(const RunArgs& args, bool is_first,
                                          LoadKind before) const {
    const int team = args.team_size.quotient(ptx::block_index());
    const Stretch stretch = Stretch::of(args, team);
    PW_NO_UNROLL
    for (int group = is_first ? stretch.first_group(team)
                              : stretch.group_after(task_of(before).group, args.teams);
         group < stretch.end_group(); group = stretch.group_after(group, args.teams)) {
      const Task task = Task::of(args, stretch, group);
      if (task.rows == 0) continue;
      const LoadKind kind{LoadKind{before.bits + LoadKind::kTask}.task() | LoadKind::kQueries};
      ptx::store_shared(address(kind), task);
      return {task.pages, (task.first_step - 1) * kStepKeys, kind.bits};
    }
    return {.kind_and_keys = LoadKind::kEnd};
  }

  ptx::SharedAddress base_;
};

}  // namespace pagewarp::mla
