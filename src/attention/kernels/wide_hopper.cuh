// Attention for wide query tiles on wgmma: out = softmax(Q K^T) V, a tile of keys at a time.
//
// Warpgroup 0 loads (hopper_loader.cuh). Each other warpgroup owns 64 of the tile's rows, and they
// meet only at the rings of Q, K and V. In its turn at the tensor cores, a math warpgroup issues
// the scores of one step and the value product of the step before. It takes the softmax as the
// product finishes, and through the next warpgroup's turn.
#pragma once

#include "attention/kernels/fragment.cuh"
#include "attention/kernels/hopper_loader.cuh"
#include "attention/kernels/hopper_memory.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/warp_products.cuh"
#include "attention/kernels/wide_finish.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/tma.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

constexpr int kMathGroups = kMathWarps / 4;
static_assert(kMathGroups == 2 || kMathGroups == 3);
/// FP8 queries of a small head leave registers to the loaders, who widen the values.
constexpr bool kLightMath =
    is_fp8(kScoreType) && greater(kHeadDim, kValueDim) <= 128 && kFeatures == 0;
// They add up to what the block is launched with: 3 x 168, or 4 x 128.
constexpr int kMathRegisters = kMathGroups == 3 ? 160 : kLightMath ? 216 : 224;
constexpr int kLoaderRegisters = (kMathGroups == 3 ? 512 : 504) - (kMathGroups * kMathRegisters);

/// The value product's first group. The softmax of so many keys nearly covers the second group.
constexpr int kEarlySteps = ceil_div(kKeySteps, 4);

/// The math warpgroups' turns at the tensor cores. Named barrier 1 + g lets warpgroup g go.
class Turns {
 public:
  explicit PW_INLINE Turns(int group) : group_(group) {
    if (group == kMathGroups - 1) pass();
  }

  PW_INLINE void wait() const { ptx::sync_named(1 + group_, 256); }

  PW_INLINE void pass() const {
    ptx::arrive_named(group_ == kMathGroups - 1 ? 1 : 2 + group_, 256);
  }

  /// Takes up the last pass, so that no barrier is left half full.
  PW_INLINE void close() const {
    if (group_ == 0) wait();
  }

 private:
  int group_;
};

class MathGroup {
 public:
  PW_INLINE MathGroup(const RunArgs& args, const SharedMemory& memory, int math_warp)
      : args_(args), first_row_(math_warp * 16), turns_(math_warp >> 2), memory_(memory) {}

  PW_INLINE void run() {
    PW_NO_UNROLL
    while (true) {
      memory_.queries.wait_until_full();
      const Task task = ptx::load_shared<Task>(memory_.task());
      if (task.rows == 0) break;
      // A short tile after others keeps their pace, so that it goes on sharing their keys in L2.
      if (task.first_row == 0 && (first_row_ & ~63) >= task.rows) {
        sit_out(task);
        continue;
      }
      if constexpr (kConfig.query_in_registers) {
        load_operands(queries_, memory_.queries.tile(), first_row_);
        release_queries();
      }
      Fragment fragment;
      if (task.steps.count > 0) {
        attend(task, fragment);
      } else {
        if constexpr (!kConfig.query_in_registers) release_queries();
        fragment.start(args_, task, task.first_head, first_row_);
      }
      finish_wide(args_, task, fragment);
    }
    turns_.close();
  }

 private:
  PW_INLINE void attend(const Task& task, Fragment& fragment) {
    Scores scores;
    Weights weights;
    memory_.keys.wait_until_full();
    turns_.wait();
    issue_scores(scores);
    turns_.pass();
    fragment.start(args_, task, task.first_head, first_row_);
    int next = task.next_step(args_.problem, 1);
    const Reach reach = fragment.reach(task.first_key(0));
    await_scores<0>(scores, next >= task.steps.count);
    fragment.weigh_first(args_, task, scores, task.first_key(0), reach, weights);

    if (next < task.steps.count) memory_.keys.wait_until_full();
    // A step is done again outside the inner loop, so the usual path does not jump over that code.
    PW_NO_UNROLL
    while (next < task.steps.count) {
      float sum[2] = {0, 0};
      PW_NO_UNROLL
      while (!ptx::any_lane(!take_step(task, next, fragment, scores, sum, weights))) {
      }
      fragment.confirm(scores, sum, weights);
    }

    issue_values(fragment, weights);
    await_early_values(weights);
    await_values(fragment, weights);
  }

  /// Takes step `next`, and advances it. True if there is another, and this needs no second look.
  PW_INLINE bool take_step(const Task& task, int& next, Fragment& fragment, Scores& scores,
                           float (&sum)[2], Weights& weights) {
    const int first_key = task.first_key(next);
    next = task.next_step(args_.problem, next + 1);
    const bool more = next < task.steps.count;
    turns_.wait();
    issue_scores(scores);
    issue_values(fragment, weights);
    turns_.pass();
    await_scores<2>(scores, !more);
    const auto free_early = [&] { await_early_values(weights); };
    const auto free_rest = [&] {
      // ptxas would move the wait for the values up past the arithmetic that is meant to overlap
      // it. It does not move it past a loop, so the wait for the next keys stands here.
      pin_weights(weights, 0, kEarlySteps);
      if (more) memory_.keys.wait_until_full();
      await_values(fragment, weights);
    };
    return more & fragment.hope<kEarlySteps>(args_, task, scores, first_key, sum, weights,
                                             free_early, free_rest);
  }

  /// A warpgroup without rows only passes on its tiles and its turns.
  PW_INLINE void sit_out(const Task& task) {
    release_queries();
    PW_NO_UNROLL
    for (int step = 0; step < task.steps.count; step = task.next_step(args_.problem, step + 1)) {
      turns_.wait();
      turns_.pass();
      if (step > 0) skip(memory_.values);
      skip(memory_.keys);
    }
    if (task.steps.count > 0) skip(memory_.values);
  }

  template <class AnyRing>
  static PW_INLINE void skip(AnyRing& ring) {
    ring.wait_until_full();
    ptx::sync_warp();
    ring.release();
  }

  PW_INLINE void release_queries() {
    ptx::sync_warp();
    memory_.queries.release();
  }

  PW_INLINE void issue_scores(Scores& scores) {
    const KeyTile keys = memory_.keys.tile();
    ptx::wgmma_fence();
    PW_UNROLL
    for (int step = 0; step < kDimSteps; ++step) {
      if constexpr (kConfig.query_in_registers) {
        ptx::wgmma<kScoreType, false>(scores, queries_[step], keys.descriptor(step), step > 0);
      } else {
        const u64 queries = memory_.queries.tile().descriptor(step, first_row_ & ~63);
        ptx::wgmma<kScoreType, false>(scores, queries, keys.descriptor(step), step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  template <int kPending>
  PW_INLINE void await_scores(Scores& scores, bool last) {
    ptx::wgmma_wait<kPending>();
    ptx::pin_registers(scores);
    memory_.keys.release();
    if (!kConfig.query_in_registers && last) memory_.queries.release();
  }

  /// The others only pad the output's groups of 32 columns, and stay zero.
  using UsedSums = float[round_up(kValueDim, 16) / 2];
  static PW_INLINE UsedSums& used_sums(Fragment& fragment) {
    return reinterpret_cast<UsedSums&>(fragment.sums);
  }

  static PW_INLINE void pin_weights(Weights& weights, int first, int end) {
    PW_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      if (step >= first && step < end) ptx::pin_registers(weights[step]);
    }
  }

  /// In two groups, so that the first weights can be replaced while the rest are still in use.
  PW_INLINE void issue_values(Fragment& fragment, Weights& weights) {
    memory_.values.wait_until_full();
    const ValueTile values = memory_.values.tile();
    ptx::pin_registers(used_sums(fragment));
    pin_weights(weights, 0, kKeySteps);
    ptx::wgmma_fence();
    PW_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      ptx::wgmma<kWeightType, true>(used_sums(fragment), weights[step],
                                    values.transposed_descriptor(step), true);
      if (step == kEarlySteps - 1 || step == kKeySteps - 1) ptx::wgmma_commit();
    }
  }

  static PW_INLINE void await_early_values(Weights& weights) {
    ptx::wgmma_wait<1>();
    pin_weights(weights, 0, kEarlySteps);
  }

  PW_INLINE void await_values(Fragment& fragment, Weights& weights) {
    ptx::wgmma_wait<0>();
    ptx::pin_registers(used_sums(fragment));
    pin_weights(weights, kEarlySteps, kKeySteps);
    memory_.values.release();
  }

  const RunArgs& args_;
  int first_row_;
  Turns turns_;
  SharedMemory memory_;
  u32 queries_[kDimSteps][4];
};

PW_KERNEL(attention_wide_hopper, kThreads, 1, HopperArgs) {
  // The shuffle keeps the address in a register; ptxas would rebuild it slowly in every step.
  const SharedMemory memory(ptx::shuffle(ptx::shared_base(), 0));
  if (ptx::thread_index() == 0) {
    memory.initialize();
    if (args.box_keys > 0 && Keys::kBoxes) ptx::prefetch_tensor_map(args.k_map);
    if (args.box_keys > 0 && Values::kBoxes) ptx::prefetch_tensor_map(args.v_map);
  }
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const int warp = warp_index();
  if (warp < kLoaderWarps) {
    ptx::shrink_registers<kLoaderRegisters>();
    run_loader(args, memory, warp);
  } else {
    ptx::grow_registers<kMathRegisters>();
    MathGroup(args.run, memory, warp - kLoaderWarps).run();
  }
}

}  // namespace pagewarp::attn
