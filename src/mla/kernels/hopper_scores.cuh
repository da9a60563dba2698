// The score warpgroup: from a stage's keys to its weights.
#pragma once

#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "mla/kernels/hopper_memory.cuh"
#include "mla/kernels/hopper_tasks.cuh"
#include "mla/kernels/problem.h"
#include "mla/kernels/task.cuh"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

constexpr int kLatentSteps = kLatentDim / 16;
constexpr int kScoreCount = kStepKeys / 2;
using Softmax = OnlineSoftmax<kConfig.type, kScoreCount>;

/// wgmma cannot name a thread's first 24 registers, so 184 hold the scores and this many operands.
constexpr int kHeldSteps = kLatentSteps - 1;
using QueryOperands = u32[kHeldSteps][4];

/// Where this lane points for the first A operand of its warp's rows.
template <class Rows>
PW_INLINE ptx::SharedAddress operand_address(Rows panel, int thread) {
  return panel.chunk(((thread & 96) >> 1) + (thread & 15), (thread >> 4) & 1);
}

/// Moves the queries out of their stage.
PW_INLINE void take_queries(Stage stage, QueryOperands& queries) {
  // The shuffle keeps these addresses from being held in registers between tasks.
  const int thread = ptx::shuffle_xor(ptx::thread_index(), 0);
  const ptx::SharedAddress from = operand_address(stage.tile(), thread);
  PW_UNROLL
  for (int step = 0; step < kRopeDim / 16; ++step) {
    u32 operand[4];
    ptx::load_matrices(operand, StageTile::moved(from, 0, kRopeChunk + (2 * step)));
    ptx::store_matrices(Panel::moved(operand_address(Stage::query_rope(), thread), 0, 2 * step),
                        operand);
  }
  u32 tail[4];
  ptx::load_matrices(tail, StageTile::moved(from, 0, 2 * kHeldSteps));
  ptx::store_matrices(operand_address(Stage::query_tail(), thread), tail);
  PW_UNROLL
  for (int step = 0; step < kHeldSteps; ++step) {
    ptx::load_matrices(queries[step], StageTile::moved(from, 0, 2 * step));
  }
  ptx::fence_async_proxy();
  ptx::sync_named(kScoreBarrier, kScoreWarps * 32);
}

/// The products that are still running when the previous step is handed over.
constexpr int kLateSteps = 3;
/// With widening, the value warps are the limit, and must not be kept waiting.
constexpr bool kHoldsBack = !kWidens;

PW_INLINE void start_scores(Stage stage, const QueryOperands& queries, Softmax::Scores& scores) {
  const StageTile keys = without_rank(stage.tile());
  ptx::wgmma_fence();
  PW_UNROLL
  for (int step = 0; step < kRopeDim / 16; ++step) {
    ptx::wgmma<kConfig.type, false>(scores, without_rank(Stage::query_rope()).descriptor(step),
                                    keys.descriptor(kLatentSteps + step), step > 0);
  }
  ptx::wgmma<kConfig.type, false>(scores, without_rank(Stage::query_tail()).descriptor(),
                                  keys.descriptor(kHeldSteps), true);
  PW_UNROLL
  for (int step = 0; step < kHeldSteps; ++step) {
    ptx::wgmma<kConfig.type, false>(scores, queries[step], keys.descriptor(step), true);
    if (kHoldsBack && step == kHeldSteps - 1 - kLateSteps) ptx::wgmma_commit();
  }
  ptx::wgmma_commit();
}

PW_INLINE void hide_keys(const Problem& problem, Stage stage, int number, int step, bool may_hide,
                         Softmax::Scores& scores) {
  if constexpr (kConfig.sparse) {
    const auto bits = ptx::load_shared<Vector<u32, 2>>(stage.key_bits());
    if ((bits.at[0] & bits.at[1]) == ~0U) return;
    u32 mine[2] = {bits.at[0] >> (2 * lane_in_quad()), bits.at[1] >> (2 * lane_in_quad())};
    ptx::pin_registers(mine);  // Or else the masks are shifted, and each takes a register.
    PW_UNROLL
    for (int i = 0; i < kScoreCount; ++i) {
      const int column = column_of(i);
      if ((mine[column / 32] & (1U << (column % 32))) == 0) scores[i] = minus_infinity();
    }
  } else {
    if (!may_hide) return;
    const Task task = block_tasks()[number];
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int visible = task.limit_of(problem, fragment_row(ptx::thread_index(), half)) -
                          (step * kStepKeys) - (2 * lane_in_quad());
      PW_UNROLL
      for (int i = 0; i < kScoreCount; ++i) {
        if (half_of(i) == half && column_of(i) >= visible) scores[i] = minus_infinity();
      }
    }
  }
}

/// Leaves the weights in the stage.
PW_INLINE void weigh(Stage previous, Stage stage, bool is_first, Softmax& softmax,
                     Softmax::Scores& scores, float scale) {
  Softmax::Weights weights;
  const Rescale rescale = softmax.step(scores, {scale, scale}, weights);
  ptx::sync_named(kScoreBarrier, kScoreWarps * 32);  // Every warp has read the rotary channels.
  PW_UNROLL
  for (int step = 0; step < kStepKeys / 16; ++step) {
    ptx::store_matrices(
        Panel::moved(operand_address(stage.last_panel(), ptx::thread_index()), 0, 2 * step),
        weights[step]);
  }
  const bool rescales = rescale.needed && !is_first;
  if (lane_index() == 0) ptx::store_shared(stage.rescale_flag(), static_cast<u8>(rescales));
  if (rescales) {
    previous.wait_until_used();
    if (lane_in_quad() == 0) {
      ptx::store_shared(Stage::rescale_factors(),
                        RowFactors{{rescale.factor[0], rescale.factor[1]}});
    }
  }
}

PW_INLINE void finish_rows(const RunArgs& args, const Task& task, const Softmax& softmax,
                           float scale) {
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    const RowTotal total = softmax.total(half, scale);
    if (lane_in_quad() == 0 && fragment_row(ptx::thread_index(), half) < task.rows) {
      ptx::store_shared(
          Stage::final_factors() + (4 * half),
          finish_row(args, task, fragment_row(ptx::thread_index(), half), total, true));
    }
  }
}

/// Lets wgmma see the weights, and whatever cp.async has brought.
PW_INLINE void fence_stages() {
  ptx::fence_async_proxy();
  ptx::sync_warp();
}

PW_INLINE void run_score_warps(const RunArgs& args) {
  const Tasks tasks = block_tasks();
  const float scale = ptx::shuffle(score_scale(args.problem), 0);
  Stage stage = Stage::of_load(0);
  PW_NO_UNROLL
  for (int number = 0;; ++number, stage = stage.next()) {
    stage.wait_until_full();
    const Task task = tasks[number];
    const int first = ptx::shuffle(task.first_step, 0);
    const int end = ptx::shuffle(task.end_step, 0);
    if (end == 0) return;
    const int first_masked = ptx::shuffle(greater(task.first_limit, 0) / kStepKeys, 0);
    QueryOperands queries;
    take_queries(stage, queries);
    stage.hand_over();

    Softmax softmax;
    Stage previous = stage;
    int step = first;
    PW_NO_UNROLL
    do {
      previous = stage;
      stage = stage.next();
      if constexpr (!kHoldsBack) {
        fence_stages();
        if (step > first) previous.hand_over();
      }
      stage.wait_until_full();
      if constexpr (kHoldsBack) fence_stages();
      Softmax::Scores scores;
      start_scores(stage, queries, scores);
      if constexpr (kHoldsBack) {
        // Held back until now, the previous step's value products run under this step's softmax.
        ptx::wgmma_wait<1>();
        if (step > first) previous.hand_over();
      }
      ptx::wgmma_wait<0>();
      ptx::pin_registers(scores);
      hide_keys(args.problem, stage, number, step, step >= first_masked, scores);
      weigh(previous, stage, step == first, softmax, scores, scale);
    } while (++step < end);

    fence_stages();
    stage.hand_over();
    previous.wait_until_used();
    finish_rows(args, tasks[number], softmax, scale);
    ptx::arrive_named(kFinishBarrier, kBlockThreads);
  }
}

}  // namespace pagewarp::mla
