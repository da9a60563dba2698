// Attention for wide query tiles on mma.sync and cp.async, for every GPU from sm_80 on.
//
// Each warp owns some of the tile's rows, and copies an equal share of each K and V tile. With two
// stages, the next tiles arrive while these are multiplied. With one, V arrives while K is
// multiplied, and the next K while V is. Each barrier says that what is multiplied next has
// arrived, and that all warps have left the buffers that are filled next.
#pragma once

#include "attention/kernels/fragment.cuh"
#include "attention/kernels/gather.cuh"
#include "attention/kernels/portable_tiles.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/warp_products.cuh"
#include "attention/kernels/wide_finish.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

constexpr int kFragments = kConfig.fragments;
constexpr int kWarpRows = 16 * kFragments;
static_assert(QueryTile::kBytes + Stages<Keys>::kBytes + Stages<Values>::kBytes ==
              kConfig.shared_bytes());

/// Turns a step's dot products into weights. It has one branch, after which the compiler can put
/// the exponentials among the value product.
PW_INLINE void weigh_together(const RunArgs& args, const Task& task,
                              Fragment (&fragments)[kFragments],
                              float (&scores)[kFragments][kScoreCount], int first_key,
                              u32 (&weights)[kFragments][kKeySteps][4]) {
  bool settled = true;
  PW_UNROLL
  for (int f = 0; f < kFragments; ++f)
    settled &= fragments[f].score(args, task, scores[f], first_key);
  if (ptx::any_lane(!settled)) {
    PW_UNROLL
    for (int f = 0; f < kFragments; ++f) fragments[f].settle(scores[f], first_key);
  }
  PW_UNROLL
  for (int f = 0; f < kFragments; ++f) fragments[f].exponentiate(scores[f], weights[f]);
}

PW_INLINE void await_copies() {
  ptx::commit_copies();
  ptx::wait_copies<0>();
}

/// No warp is reading the keys of `stage`, before or after.
PW_INLINE void attend(const RunArgs& args, const Task& task, Fragment (&fragments)[kFragments],
                      int& stage) {
  const Problem& problem = args.problem;
  const int head = task.first_head;
  const int first_row = fragments[0].first_row;
  const int key_row = first_row / kWarpRows * kWarpKeys;
  const QueryTile queries{ptx::shared_base()};
  Stages<Keys> keys(queries.base + QueryTile::kBytes, key_row);
  Stages<Values> values(keys.tile(0).base + Stages<Keys>::kBytes, key_row);

  int next = task.next_step(problem, 1);
  LanePlaces places(args, task, 0, key_row);
  LanePlaces next_places(args, task, next, key_row);
  bool bad_page = false;
  const auto start_step = [&] {
    bad_page |= places.has_bad_page(args);
    keys.start(args, head, places, stage);
    if constexpr (kStages == 2) values.start(args, head, places, stage);
  };
  copy_queries<kWarpRows>(problem, task, head, queries, first_row);
  start_step();

  PW_NO_UNROLL
  for (int step = 0; step < task.steps.count;) {
    const int first_key = task.first_key(step);
    const int current = stage;
    step = next;
    next = task.next_step(problem, next + 1);
    stage ^= kStages - 1;
    await_copies();
    keys.finish(problem, first_key, current);
    if constexpr (kStages == 2) values.finish(problem, first_key, current);
    ptx::sync_block();
    if constexpr (kStages == 1) values.start(args, head, places, current);
    places = next_places;

    float scores[kFragments][kScoreCount];
    score_keys(scores, keys.tile(current), [&](u32(&operand)[4], int fragment, int dim_step) {
      ptx::load_matrices(operand, QueryTile::moved(operand_address(queries, first_row),
                                                   16 * fragment, 2 * dim_step));
    });
    if constexpr (kStages == 2) start_step();
    u32 weights[kFragments][kKeySteps][4];
    weigh_together(args, task, fragments, scores, first_key, weights);
    next_places = LanePlaces(args, task, next, key_row);

    if constexpr (kStages == 1) {
      await_copies();
      values.finish(problem, first_key, current);
      ptx::sync_block();
      start_step();
    }
    add_values(fragments, weights, values.tile(current));
  }
  await_copies();  // The last step has copied zeros to where the next task's first tiles will go.
  if (bad_page) report(args, kBadPageId);
}

PW_KERNEL(attention_wide_portable, kThreads, kConfig.blocks_per_sm, RunArgs) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int first_row = warp_index() * kWarpRows;
  int stage = 0;
  for_each_task(args, [&](const Task& task) {
    Fragment fragments[kFragments];
    PW_UNROLL
    for (int f = 0; f < kFragments; ++f) {
      fragments[f].start(args, task, task.first_head, first_row + (16 * f));
    }
    if (task.steps.count > 0) attend(args, task, fragments, stage);
    PW_UNROLL
    for (Fragment& fragment : fragments) finish_wide(args, task, fragment);
  });
}

}  // namespace pagewarp::attn
