// The Hopper kernel for weights of the activations' own type.
#pragma once

#include "device/ptx/thread.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/types.h"
#include "gemm/kernels/hopper.cuh"
#include "gemm/kernels/hopper_rows.cuh"
#include "gemm/kernels/hopper_runs.cuh"
#include "gemm/kernels/hopper_stages.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/sum_bits.cuh"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

struct NoScales {
  NoScales() = default;
  PW_INLINE NoScales(Stage /*stage*/, int /*first_row*/, int /*panel*/) {}
  static PW_INLINE float of(int /*slab*/, int /*i*/) { return 1; }
};

struct PlainWeights : RowWeights {
  using Sum = SumType<kConfig.form.type == Operand::kI8>::Type;
  static constexpr bool kCopiesScales = false;

  template <class Sums>
  static PW_INLINE void multiply(const RunArgs& /*args*/, const Work& work, int first_row,
                                 Stages& stages, Sums& sums) {
    if constexpr (kConfig.form.type == Operand::kE4M3 && !kConfig.form.fast_sums) {
      Runs<NoScales>(first_row, stages, sums).multiply(work.steps);
    } else {
      multiply_straight(work.steps, first_row, stages, sums);
    }
  }

 private:
  /// A step's products are queued before those of the last have ended.
  static PW_INLINE void multiply_straight(int steps, int first_row, Stages& stages,
                                          Sum (&sums)[kSlabs][kColumns / 2]) {
    PW_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const Stage stage = stages.take();
      ptx::wgmma_fence();
      PW_UNROLL
      for (int i = 0; i < kSlabs * kPanels; ++i) {
        start_panel(sums[i / kPanels], stage, first_row + (64 * (i / kPanels)), i % kPanels,
                    step > 0 || i % kPanels > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (step > 0) stages.release();
    }
    ptx::wgmma_wait<0>();
    stages.release();
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) ptx::pin_registers(sums[slab]);
  }
};

PW_KERNEL(gemm_hopper, kThreads, kConfig.shape.blocks_per_sm, HopperArgs) {
  if (ptx::thread_index() == 32) ptx::prefetch_tensor_map(args.weight_map);
  run_hopper<PlainWeights>(args);
}

}  // namespace pagewarp::gemm
