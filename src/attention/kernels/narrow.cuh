// Attention for requests of up to 16 rows a KV head: decode and short verification.
//
// Memory is the limit, so each warp streams keys through a ring of its own with cp.async, and
// meets no other warp until the task ends. A task has 2^head_shift adjacent KV heads; warps that
// have the same head take its tiles in turn, and merge through shared memory at the end.
// mma.sync is fast enough for this, so the kernel serves every architecture.
#pragma once

#include "attention/kernels/fragment.cuh"
#include "attention/kernels/gather.cuh"
#include "attention/kernels/narrow_finish.cuh"
#include "attention/kernels/narrow_stream.cuh"
#include "attention/kernels/output.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/warp_products.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// Reads the task's queries into A operands: straight, unless they must be converted.
PW_INLINE void load_queries(const Problem& problem, const Task& task, int warp, int head,
                            u32 (&operands)[kDimSteps][4]) {
  if constexpr (Queries::kConverted) {
    const QueryTile tile{memory_of_warp(warp)};
    copy_queries<kNarrowRows>(problem, task, head, tile, 0);
    ptx::sync_warp();
    load_operands(operands, tile, 0);
    ptx::sync_warp();
    return;
  }
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    const auto* row =
        reinterpret_cast<const u32*>(task.query(problem, head, quad_index() + (8 * half)));
    PW_UNROLL
    for (int chunk = 0; chunk < 2 * kDimSteps; ++chunk) {
      const bool exists = row != nullptr && chunk < kHeadDim / 8;
      operands[chunk / 2][(2 * (chunk % 2)) + half] =
          exists ? ptx::load_global(row + (4 * chunk) + lane_in_quad()) : 0;
    }
  }
}

PW_INLINE void attend(const RunArgs& args, const Task& task, int warp, int head,
                      Fragment (&fragment)[1]) {
  u32 queries[kDimSteps][4];
  KeyStream stream(args, task, memory_of_warp(warp), head, (warp >> task.head_shift) * kTileKeys);
  stream.start([&] { load_queries(args.problem, task, warp, head, queries); });
  fragment[0].start(args, task, head, 0);
  prepare_finish(args, task);
  stream.for_each_tile([&](KeyTile keys, ValueTile values, int first_key) {
    float scores[1][kScoreCount];
    score_keys(scores, keys, [&](u32(&operand)[4], int /*fragment*/, int dim_step) {
      PW_UNROLL
      for (int i = 0; i < 4; ++i) operand[i] = queries[dim_step][i];
    });
    u32 weights[1][kKeySteps][4];
    weigh_keys(args, task, fragment, scores, first_key, weights);
    add_values(fragment, weights, values);
  });
  ptx::sync_warp();
}

PW_KERNEL(attention_narrow, kThreads, kConfig.blocks_per_sm, RunArgs) {
  // The wide kernel has waited before it let this one start, and they write different rows.
  if (!args.follows_wide) ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const int warp = warp_index();
  for_each_task(args, [&](const Task& task) {
    const int heads = 1 << task.head_shift;
    const int head = task.first_head + (warp & (heads - 1));
    Fragment fragment[1];
    attend(args, task, warp, head, fragment);
    if (heads == kMathWarps && task.pieces == 1) {
      write_fragment(args, task, head, fragment[0], {fragment[0].total(0), fragment[0].total(1)});
    } else {
      finish_together(args, task, warp, fragment[0]);
    }
  });

  // Whoever waits for this kernel must thereby wait for the wide one too.
  if (args.follows_wide && ptx::block_index() == 0) ptx::wait_for_previous_kernel();
}

}  // namespace pagewarp::attn
