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
#include "mla/kernels/hopper_args.h"
#include "mla/kernels/hopper_fill.cuh"
#include "mla/kernels/hopper_loads.cuh"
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

PW_INLINE void write_rows(const RunArgs& args, const Task& task, int thread, const Sums& sums,
                          RowFactors factors) {
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    u8* row = task.result_of(args, fragment_row(thread, half)) + ((thread >> 7) * kOwnColumns * 2) +
              (16 * (thread & 3));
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
      if (fragment_row(thread, half) < task.rows) {
        ptx::store_global(reinterpret_cast<Vector<u32, 4>*>(row + (64 * span)), words);
      }
    }
  }
}

/// The kinds of the loads that have been started and not yet used.
class KindQueue {
 public:
  /// 0 is the oldest.
  PW_INLINE LoadKind operator[](int i) const { return {(bytes_ >> (8 * i)) & 0xFFU}; }
  PW_INLINE void push(LoadKind kind) { bytes_ = (bytes_ >> 8) | (kind.bits << 16); }

 private:
  u32 bytes_ = 0;
};

/// Turn n uses load n and starts load n + 3 in its place. While its products run, it finds the
/// addresses of that one, looks up the keys of load n + 4, and plans load n + 5.
///
/// FP8 is widened in two halves: one under the scores of load n + 1, the other under the next
/// turn's products.
PW_INLINE void run_value_warps(const HopperArgs& args, int side) {
  constexpr int kFirstTurn = -kStages - 2;
  const Loads loads = block_loads();
  Filler filler(args);
  Stage stage = Stage::of_load(kFirstTurn);
  KindQueue kinds;
  Entries entries{};
  Sums sums;
  PW_NO_UNROLL
  for (int turn = kFirstTurn; !kinds[0].is(LoadKind::kEnd); ++turn, stage = stage.next()) {
    const LoadKind kind = kinds[0];
    if (kind.bits != 0) stage.wait_until_weighed();
    if (kind.is(LoadKind::kKeys)) start_sums(stage, side, kind.is(LoadKind::kFirst), sums);

    filler.refresh();
    if constexpr (kWidens) {
      if (kinds[1].is(LoadKind::kKeys)) filler.widen_row(stage.next(), 1);
      if (kinds[1].bits != 0) filler.publish(stage.next());
    }
    if (filler.leads(0)) loads.plan(args, turn + kStages + 2);
    const Load load = loads[turn + kStages];
    kinds.push({ptx::shuffle(load.kind().bits, 0)});
    const bool boxed = !kWidens && !kConfig.sparse && kinds[2].is(LoadKind::kBoxed);
    const int page = entries.at[0];
    Sources sources{};
    if (!boxed) filler.locate(stage, load, kinds[2], entries, sources);
    entries = filler.look_up(loads[turn + kStages + 1]);

    ptx::wgmma_wait<0>();
    ptx::pin_registers(sums);
    RowFactors finish{};
    if (kind.is(LoadKind::kLast)) finish = ptx::load_shared<RowFactors>(Stage::final_factors());
    ptx::sync_named(kValueBarrier, kValueWarps * 32);
    if (boxed) {
      filler.start_boxes(stage, kinds[2], load.first_key, page);
    } else {
      filler.start(stage, kinds[2], sources);
    }
    if (kind.bits != 0 && filler.leads(1)) stage.mark_used();

    if (kind.is(LoadKind::kLast))
      write_rows(args.run, loads.task_of(kind), filler.thread(), sums, finish);
    if constexpr (kWidens) {
      filler.refresh();
      ptx::wait_copies<1>();
      ptx::sync_warp();
      if (kinds[1].is(LoadKind::kKeys)) filler.widen_row(stage.next().next(), 0);
    }
  }
}

}  // namespace pagewarp::mla
