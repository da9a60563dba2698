// MLA on Hopper, dense and sparse, for every cache format.
//
// A stage holds 64 cache rows, which serve as keys and as values. One warpgroup keeps the tile's
// queries in registers, multiplies them by the keys and runs the softmax. Two more keep the
// output's sums in theirs. That leaves shared memory for three stages, and no registers for a
// loading warpgroup, so the value warps, which are otherwise idle, refill each stage.
//
// The stages see one sequence of loads: a task's queries, its steps, the next task's queries, and
// so on. The next task's first loads are therefore under way while this one ends.
#pragma once

#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/tma.cuh"
#include "device/warp.cuh"
#include "mla/kernels/hopper_args.h"
#include "mla/kernels/hopper_memory.cuh"
#include "mla/kernels/hopper_scores.cuh"
#include "mla/kernels/hopper_values.cuh"

namespace pagewarp::mla {

/// Brings the arguments into the constant cache together. The first task would wait for each line
/// in turn. The store only keeps the loads alive, and final factors later replace it.
PW_INLINE void touch_arguments(const RunArgs& args) {
  const auto* bytes = reinterpret_cast<const u8*>(&args);
  u32 sum = 0;
  PW_UNROLL
  for (u32 i = 0; i < sizeof(RunArgs); i += 32) sum += bytes[i];
  ptx::store_shared(Stage::final_factors(), sum);
}

PW_KERNEL(mla_hopper, kBlockThreads, 1, HopperArgs) {
  if (ptx::thread_index() == 0) {
    Stage::initialize();
    if (args.has_maps) {
      ptx::prefetch_tensor_map(args.latent_map);
      ptx::prefetch_tensor_map(args.rope_map);
    }
    ptx::fence_mbarrier_init();
  }
  if (ptx::thread_index() == kScoreWarps * 32) touch_arguments(args.run);
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const int warpgroup = warp_index() / 4;
  if (warpgroup == 0) {
    ptx::grow_registers<184>();
    run_score_warps(args.run);
  } else {
    ptx::shrink_registers<160>();
    ValueWarp(args, warpgroup - 1).run();
  }
}

}  // namespace pagewarp::mla
