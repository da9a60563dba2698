// The value warpgroups: each sums half of the latent channels, and they refill what they have used.
#pragma once

#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/softmax.cuh"
#include "device/tile.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "mla/kernels/hopper_args.h"
#include "mla/kernels/hopper_fill.cuh"
#include "mla/kernels/hopper_loads.cuh"
#include "mla/kernels/hopper_memory.cuh"
#include "mla/kernels/hopper_output.cuh"
#include "mla/kernels/hopper_tasks.cuh"
#include "mla/kernels/problem.h"
#include "mla/kernels/task.cuh"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

using ValueTile = Tile<kStepKeys, kOwnColumns * 2>;

PW_INLINE void start_sums(Stage stage, int side, bool is_first, Sums& sums) {
  if (ptx::any_lane(ptx::load_shared<u8>(stage.rescale_flag()) != 0)) {
    const auto factors = ptx::load_shared<RowFactors>(Stage::rescale_factors());
    Rescale{true, {factors.at[0], factors.at[1]}}.apply(sums);
  }
  const ValueTile values{without_rank(stage.tile()).base + (side * ValueTile::kBytes)};
  ptx::pin_registers(sums);
  ptx::wgmma_fence();
  PW_UNROLL
  for (int step = 0; step < kStepKeys / 16; ++step) {
    ptx::wgmma<kConfig.type, true>(sums, without_rank(stage.last_panel()).descriptor(step),
                                   values.transposed_descriptor(step), step > 0 || !is_first);
  }
  ptx::wgmma_commit();
}

/// Turn n uses load n and starts load n + 3 in its place. While its products run, it finds the
/// addresses of that one, and looks up the keys of load n + 4. The load after a task's last step
/// has no products, and its turn writes that task's rows instead.
///
/// FP8 is widened in two halves: one under the scores of load n + 1, the other under the next
/// turn's products.
class ValueWarp {
 public:
  PW_INLINE ValueWarp(const HopperArgs& args, int side) : args_(args), side_(side), filler_(args) {}

  PW_INLINE void run() {
    plan_tasks(0);
    ptx::sync_named(kValueBarrier, kValueWarps * 32);
    kinds_.push(load_.advance(block_tasks(), {}));
    PW_NO_UNROLL
    while (true) {
      use_load(kinds_);
      if (kinds_[0].is(LoadKind::kQueries | LoadKind::kEnd)) {
        finish_task();
        if (kinds_[0].is(LoadKind::kEnd)) return;
      }
      refill(kinds_);
      // Most turns are alike. Their own copy of the code is spared every test of a kind.
      PW_NO_UNROLL
      while (kinds_.is_steady()) {
        use_load(KindQueue::steady());
        refill(KindQueue::steady());
      }
    }
  }

 private:
  PW_INLINE void plan_tasks(int first) const {
    if (filler_.thread() < Tasks::kBatch) block_tasks().plan(args_.run, first);
  }

  PW_INLINE void use_load(KindQueue kinds) {
    if (kinds[0].is(LoadKind::kQueries | LoadKind::kKeys)) stage_.wait_until_weighed();
    if (kinds[0].is(LoadKind::kKeys))
      start_sums(stage_, side_, kinds[0].is(LoadKind::kFirst), sums_);
    filler_.refresh();
    if constexpr (kWidens) {
      if (kinds[1].is(LoadKind::kKeys)) filler_.widen_row(stage_.next(), 1);
      if (kinds[1].bits != 0) filler_.publish(stage_.next());
      filler_.refresh();
    }
  }

  PW_INLINE void finish_task() {
    ptx::wgmma_wait<0>();  // Nothing is running, but ptxas cannot know that.
    ptx::pin_registers(sums_);
    if (finished_ >= 0)
      write_rows(args_.run, block_tasks()[finished_], stage_, filler_.thread(), sums_);
    ++finished_;
  }

  PW_INLINE void refill(KindQueue kinds) {
    const Load load = load_;
    const bool boxed = filler_.takes_boxes(load, kinds[3]);
    const Entries entries = entries_;
    kinds_ = kinds;
    kinds_.push(load_.advance(block_tasks(), kinds[3]));
    if (kinds_[3].is(LoadKind::kKeys)) entries_ = filler_.look_up(load_);
    Sources sources{};
    if (!boxed) filler_.locate(stage_, load, kinds[3], entries, sources);

    ptx::wgmma_wait<0>();
    ptx::pin_registers(sums_);
    if (kinds[0].is(LoadKind::kLast)) {
      ptx::sync_named(kFinishBarrier, kBlockThreads);
    } else if (kinds[0].bits != 0) {
      ptx::sync_named(kValueBarrier, kValueWarps * 32);
    }
    if (boxed) {
      filler_.start_boxes(stage_, load, entries.at[0]);
    } else {
      filler_.start(stage_, kinds[3], sources);
    }
    if (kinds[0].bits != 0 && filler_.leads(1)) stage_.mark_used();

    if constexpr (kWidens) {
      filler_.refresh();
      ptx::wait_copies<1>();
      ptx::sync_warp();
      if (kinds[2].is(LoadKind::kKeys)) filler_.widen_row(stage_.next().next(), 0);
    }
    if (kinds_[3].is(LoadKind::kQueries) && (load_.task + 1) % Tasks::kBatch == 0) {
      plan_tasks(load_.task + 1);
    }
    stage_ = stage_.next();
  }

  const HopperArgs& args_;
  int side_;
  Filler filler_;
  Stage stage_ = Stage::of_load(-kStages);
  KindQueue kinds_;  ///< Of loads n to n + 3.
  Load load_;        ///< Number n + 3.
  Entries entries_{};
  int finished_ = -1;  ///< The task that ends next.
  Sums sums_;
};

}  // namespace pagewarp::mla
