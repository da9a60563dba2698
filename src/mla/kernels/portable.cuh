// MLA with mma.sync and cp.async, for sm_80 and later.
//
// A block takes 32 rows, and walks the keys through two stages of 32. All threads fill one stage
// while the other is read. Four warps share 16 rows: each keeps a quarter of the queries' channels
// in registers, and finds that quarter's part of the scores. They add the parts up through shared
// memory, all take the same softmax, and each sums a quarter of the values' channels.
//
// The block's one barrier in a stage publishes that stage, and frees the other and the partial
// scores. Stages alternate across tasks too, so a new task needs no barrier of its own.
#pragma once

#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "mla/kernels/portable_keys.cuh"
#include "mla/kernels/portable_rows.cuh"
#include "mla/kernels/portable_shape.h"
#include "mla/kernels/task.cuh"
#include "mla/kernels/work.h"

namespace pagewarp::mla {
namespace portable {

/// `stage` is free before and after.
PW_INLINE void run_task(const RunArgs& args, const Task& task, int warp, Stage& stage) {
  const int first_key = task.first_step * kStepKeys;
  const int end_key = static_cast<int>(lesser<i64>(i64{task.end_step} * kStepKeys, task.kv_len));
  KeyLoader loader(args, task, first_key, end_key);
  WarpRows rows(args, task, warp);
  if (first_key < end_key) loader.start(stage);
  PW_NO_UNROLL
  for (int key = first_key; key < end_key; key += kStageKeys) {
    loader.finish(stage);
    ptx::sync_block();
    if (key + kStageKeys < end_key) loader.start(stage.other());
    if (rows.exist()) rows.attend(stage, key);
    stage = stage.other();
  }
  if (rows.exist()) rows.write();
}

}  // namespace portable

PW_KERNEL(mla_portable, kPortableThreads, 1, RunArgs) {
  const int warp = warp_index();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int team = args.team_size.quotient(ptx::block_index());
  const Stretch stretch = Stretch::of(args, team);
  portable::Stage stage{0};
  PW_NO_UNROLL
  for (int group = stretch.first_group(team); group < stretch.end_group();
       group = stretch.group_after(group, args.teams)) {
    const Task task = Task::of(args, stretch, group);
    if (task.rows > 0) portable::run_task(args, task, warp, stage);
  }
}

}  // namespace pagewarp::mla
