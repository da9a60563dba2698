// Attention for requests of up to 16 rows a KV head: decode and short verification.
//
// Memory is the limit, so each warp streams keys through a ring of its own with cp.async, and
// meets no other warp until the task ends. A task has 2^head_shift adjacent KV heads; warps that
// have the same head take its tiles in turn, and merge through shared memory at the end.
// mma.sync is fast enough for this, so the kernel serves every architecture.
#pragma once

#include "attention/kernels/arguments.cuh"
#include "attention/kernels/fragment.cuh"
#include "attention/kernels/narrow_finish.cuh"
#include "attention/kernels/narrow_merges_wide.cuh"
#include "attention/kernels/narrow_products.cuh"
#include "attention/kernels/narrow_queries.cuh"
#include "attention/kernels/narrow_spans.cuh"
#include "attention/kernels/narrow_stream.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/warp_products.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// A template, so that only the products that suit the cache's type are compiled.
template <class AnyKeys = Keys, class AnyValues = Values>
PW_INLINE void attend(const RunArgs& args, const Task& task, KeyStream& stream,
                      const WarpQueries& queries, Fragment (&fragment)[1]) {
  bool has_sums = false;
  const auto weigh = [&](Scores& scores, int first_key, Weights& weights) {
    const Rescale rescale = fragment[0].weigh(args, task, scores, first_key, weights);
    if (has_sums) rescale.apply(fragment[0].sums);
    has_sums = true;
  };
  stream.for_each_tile([&](ptx::SharedAddress keys, ptx::SharedAddress values, int first_key) {
    Scores scores[1];
    Weights weights[1];
    if constexpr (AnyKeys::kStaged && kWidensInRegisters) {
      score_stored_keys<AnyKeys>(scores[0], {keys},
                                 [&](u32(&operand)[4], int step) { queries.get(operand, step); });
      weigh(scores[0], first_key, weights[0]);
      add_stored_values<AnyValues>(fragment[0], weights[0], {values});
    } else {
      score_keys(scores, {keys},
                 [&](u32(&operand)[4], int /*fragment*/, int step) { queries.get(operand, step); });
      weigh(scores[0], first_key, weights[0]);
      add_values(fragment, weights, {values});
    }
  });
}

PW_INLINE void run_task(const RunArgs& args, const Task& task, int warp) {
  const int heads = 1 << task.head_shift;
  const int head = task.first_head + (warp & (heads - 1));
  WarpQueries queries(warp);
  KeyStream stream(args, task, memory_of_warp(warp), head, (warp >> task.head_shift) * kTileKeys);
  stream.start([&] { queries.start_loading(args.problem, task, head); });
  Fragment fragment[1];
  fragment[0].start(args, task, head, 0);
  JointFinish joint_finish(args, task);
  queries.finish_loading(task);

  attend(args, task, stream, queries, fragment);
  if (heads == kMathWarps && task.pieces == 1) {
    finish_alone(args, task, head, fragment[0]);
  } else {
    joint_finish.run(warp, fragment[0]);
  }
}

/// Narrow items are never dealt, so a block's are consecutive.
PW_INLINE void run_tasks(const RunArgs& args, const BlockWork& work, bool plain, int warp) {
  WorkItem item = work.first;
  const int end = work.range.run_begin + work.range.count;
  PW_NO_UNROLL
  for (int next = work.range.run_begin + 1;; ++next) {
    const Task task = Task::of_narrow(args, item, plain);
    const WarpRecord<WorkItem> record(args.lists.items + lesser(next, end - 1));
    if (task.rows > 0) run_task(args, task, warp);
    if (next == end) return;
    item = record.get();
  }
}

/// Loads it whole into each lane. These loads are not put off until their first use.
PW_INLINE BlockWork load_block_work(const BlockWork* address) {
  constexpr int kChunks = sizeof(BlockWork) / 16;
  union {
    Vector<float, 4> chunks[kChunks];
    BlockWork work;
  } both{};
  PW_UNROLL
  for (int i = 0; i < kChunks; ++i) {
    both.chunks[i] = ptx::load_global_fresh(reinterpret_cast<const Vector<float, 4>*>(address) + i);
  }
  return both.work;
}

PW_KERNEL(attention_narrow, kThreads, kConfig.blocks_per_sm, RunArgs) {
  const int warp = warp_index();
  // The vote keeps the compiler from putting this off until after the wait.
  const bool plain = ptx::any_lane(Task::reads_every_key(args.problem));
  touch_arguments<sizeof(RunArgs) - sizeof(RopeTurns)>(args,
                                                       memory_of_warp(warp) + (4 * lane_index()));
  // The call's first kernel has waited before it let the next one start, and no two of its kernels
  // write the same rows.
  const bool overlaps = args.follows_wide || args.problem.follows_level;
  if (!overlaps) ptx::wait_for_previous_kernel();

  const BlockWork work = load_block_work(args.lists.blocks + ptx::block_index());
  const bool scheduled = is_scheduled(args);
  ptx::let_next_kernel_start();
  if (scheduled && work.range.count > 0) run_tasks(args, work, plain, warp);
  if (scheduled && args.follows_wide) merge_wide_items(args, warp);

  // Whoever waits for this kernel must thereby wait for those too. The last block does it, as
  // it is the last to be given an SM.
  if (overlaps && ptx::block_index() == ptx::block_count() - 1) ptx::wait_for_previous_kernel();
}

}  // namespace pagewarp::attn
