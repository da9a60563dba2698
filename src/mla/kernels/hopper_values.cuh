// The value warpgroups: each sums half of the latent channels, and they refill what they have used.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/softmax.cuh"
#include "device/tile.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "mla/kernels/hopper_fill.cuh"
#include "mla/kernels/hopper_memory.cuh"
#include "mla/kernels/problem.h"
#include "mla/kernels/task.cuh"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

constexpr int kOwnColumns = kLatentDim / 2;
using Sums = float[kOwnColumns / 2];
using ValueTile = Tile<kStepKeys, kOwnColumns * 2>;

PW_INLINE void start_sums(Stage stage, int side, bool is_first, Sums& sums) {
  if (ptx::any_lane(ptx::load_shared<u8>(stage.rescale_flag()) != 0)) {
    const auto factors = ptx::load_shared<RowFactors>(Stage::rescale_factors());
    Rescale{true, {factors.at[0], factors.at[1]}}.apply(sums);
  }
  const ValueTile values{stage.tile().base + (side * ValueTile::kBytes)};
  ptx::pin_registers(sums);
  ptx::wgmma_fence();
  PW_UNROLL
  for (int step = 0; step < kStepKeys / 16; ++step) {
    ptx::wgmma<kConfig.type, true>(sums, stage.last_panel().descriptor(step),
                                   values.transposed_descriptor(step), step > 0 || !is_first);
  }
  ptx::wgmma_commit();
}

PW_INLINE void write_partial(const RunArgs& args, const Task& task, int side, const Sums& sums) {
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (fragment_row(half) >= task.rows) continue;
    float* row = args.partials.rows + (i64{task.partial_row + fragment_row(half)} * kLatentDim) +
                 (side * kOwnColumns) + (2 * lane_in_quad());
    PW_UNROLL
    for (int i = 2 * half; i < kOwnColumns / 2; i += 4) {
      ptx::store_global(reinterpret_cast<Vector<float, 2>*>(row + column_of(i)),
                        Vector<float, 2>{{sums[i], sums[i + 1]}});
    }
  }
}

PW_INLINE void write_output(const Problem& problem, const Task& task, int side, const Sums& sums,
                            RowFactors factors) {
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    const RowPlace place = task.place_of(problem, fragment_row(half));
    u8* row =
        problem.out.row(place.token, place.head) + (side * kOwnColumns * 2) + (16 * lane_in_quad());
    PW_UNROLL
    for (int span = 0; span < kOwnColumns / 32; ++span) {
      Vector<u32, 4> words;
      PW_UNROLL
      for (int j = 0; j < 4; ++j) {
        const int i = (16 * span) + (4 * j) + (2 * half);
        words.at[j] =
            ptx::pack<kConfig.type>(sums[i] * factors.at[half], sums[i + 1] * factors.at[half]);
      }
      quad_transpose(words);
      if (fragment_row(half) < task.rows) {
        ptx::store_global(reinterpret_cast<Vector<u32, 4>*>(row + (64 * span)), words);
      }
    }
  }
}

/// Turn number n uses load n, starts the copies of load n + 3, and looks up the keys of the next.
PW_INLINE void run_value_warps(const RunArgs& args, int side) {
  Sums sums;
  int entry = -1;
  PW_NO_UNROLL
  for (int index = -kStages - 1;; ++index) {
    const Stage stage(index);
    const Stage planned(index + kStages + 1);
    if (ptx::thread_index() == kScoreWarps * 32) plan_load(args, index + kStages + 1);

    enum : int { kEnd = 1, kKeys = 2, kFirst = 4, kLast = 8 };
    int kind = 0;
    if (index >= 0) {
      const Load load = stage.load();
      kind = ptx::shuffle((load.is_end() ? kEnd : 0) | (load.has_keys() ? kKeys : 0) |
                              (load.step == load.task.first_step ? kFirst : 0) |
                              (load.is_last() ? kLast : 0),
                          0);
      if ((kind & kEnd) != 0) return;
    }
    if constexpr (kWidens && (kConfig.variant & 8) != 0) {
      if (index + kStages > 0) finish_fill(args.problem.cache, Stage(index + kStages - 1));
    }
    if (index >= 0) stage.wait_until_weighed();
    if ((kind & kKeys) != 0) {
      start_sums(stage, side, (kind & kFirst) != 0, sums);
      if constexpr (kWidens && (kConfig.variant & 8) == 0) {
        finish_fill(args.problem.cache, Stage(index + kStages - 1));
      }
      ptx::wgmma_wait<0>();
      ptx::pin_registers(sums);
    } else if constexpr (kWidens && (kConfig.variant & 8) == 0) {
      if (index + kStages > 0) finish_fill(args.problem.cache, Stage(index + kStages - 1));
    }
    RowFactors finish{};
    if ((kind & kLast) != 0) finish = ptx::load_shared<RowFactors>(Stage::final_factors());
    ptx::sync_named(kValueBarrier, kValueWarps * 32);
    if (index >= 0 && ptx::thread_index() == kScoreWarps * 32) stage.mark_used();

    // A load that followed the copies would return only after them.
    const int next_entry = look_up(args.problem, planned.load());
    if (index + kStages >= 0) start_fill(args, Stage(index + kStages), entry);
    entry = next_entry;
    if constexpr ((kConfig.variant & 2) == 0) prefetch_keys(args, planned.load(), entry);

    if ((kind & kLast) == 0) continue;
    const Task task = stage.load().task;
    if (task.partial_row >= 0) {
      write_partial(args, task, side, sums);
    } else {
      write_output(args.problem, task, side, sums, finish);
    }
  }
}

}  // namespace pagewarp::mla
