// Attention for wide query tiles on mma.sync and cp.async, for every GPU from sm_80 on.
//
// Each warp owns some of the tile's rows, and copies an equal share of each K and V tile. There is
// one buffer for each: V arrives while K is multiplied, and the next K while V is. Each of a
// step's two barriers says that one buffer has arrived, and that all warps have left the other.
#pragma once

#include "attention/kernels/fragment.cuh"
#include "attention/kernels/gather.cuh"
#include "attention/kernels/merge.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/warp_products.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

constexpr int kFragments = kConfig.fragments;
constexpr int kWarpRows = 16 * kFragments;
constexpr int kWarpKeys = kTileKeys / kMathWarps;
static_assert(QueryTile::kBytes + KeyTile::kBytes + ValueTile::kBytes == kConfig.shared_bytes());

PW_INLINE void wait_for_all_copies() {
  ptx::commit_copies();
  ptx::wait_copies<0>();
  ptx::sync_block();
}

PW_INLINE void attend(const RunArgs& args, const Task& task, Fragment (&fragments)[kFragments]) {
  const Problem& problem = args.problem;
  const QueryTile queries{ptx::shared_base()};
  const KeyTile keys{queries.base + QueryTile::kBytes};
  const ValueTile values{keys.base + KeyTile::kBytes};
  const int first_row = fragments[0].first_row;
  const int key_row = first_row / kWarpRows * kWarpKeys;

  // The last task's final barrier came after every read of these two buffers.
  KeyPlaces<kWarpKeys> places(args, task.request, task.first_key(0) + key_row);
  copy_queries<kWarpRows>(problem, task, queries, first_row);
  places.copy(args, problem.k, task.first_head, keys, key_row);

  PW_NO_UNROLL
  for (int step = 0; step < task.steps.count; ++step) {
    const bool has_next = step + 1 < task.steps.count;
    wait_for_all_copies();
    places.copy(args, problem.v, task.first_head, values, key_row);
    if (has_next) places = {args, task.request, task.first_key(step + 1) + key_row};

    float scores[kFragments][kScoreCount];
    score_keys(scores, keys, [&](u32(&operand)[4], int fragment, int dim_step) {
      ptx::load_matrices(operand, QueryTile::moved(operand_address(queries, first_row),
                                                   16 * fragment, 2 * dim_step));
    });
    u32 weights[kFragments][kKeySteps][4];
    weigh_keys(args, fragments, scores, task.first_key(step), weights);

    wait_for_all_copies();
    if (has_next) places.copy(args, problem.k, task.first_head, keys, key_row);

    add_values(fragments, weights, values);
  }
}

PW_KERNEL(attention_wide_portable, kThreads, kConfig.blocks_per_sm, RunArgs) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int first_row = warp_index() * kWarpRows;
  for_each_task(args, [&](const Task& task) {
    Fragment fragments[kFragments];
    PW_UNROLL
    for (int f = 0; f < kFragments; ++f) fragments[f].start(args, task, first_row + (16 * f));
    if (task.steps.count > 0) attend(args, task, fragments);
    finish_wide(args, task, fragments);
  });
}

}  // namespace pagewarp::attn
