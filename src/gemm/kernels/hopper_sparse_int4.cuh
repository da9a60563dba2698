// The Hopper kernel for 2:4 sparse 4-bit weights.
//
// The survivors are the A operands, in registers. A record's second half is unpacked while the
// tensor cores read its first, and other warpgroups keep them busy between records.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/ptx/wgmma_sparse.cuh"
#include "device/types.h"
#include "gemm/kernels/hopper.cuh"
#include "gemm/kernels/hopper_records.cuh"
#include "gemm/kernels/hopper_stages.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/sparse_operands.cuh"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

struct SparseInt4Weights : RecordWeights {
  using Sum = float;
  using Sums = float[kSlabs][kColumns / 2];
  static constexpr bool kCopiesScales = false;

  static PW_INLINE void multiply(const RunArgs& /*args*/, const Work& work, int first_row,
                                 Stages& stages, Sums& sums) {
    PW_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      const Stage stage = stages.take();
      SparseInt4Record records[kSlabs];
      PW_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        records[slab].load(record(stage, first_row, slab), ptx::thread_index() & 127);
      }
      Operands operands[2];
      PW_UNROLL
      for (int half = 0; half < 2; ++half) {
        unpack(records, half, operands[half]);
        start_half(sums, operands[half], stage, half, step > 0 || half > 0);
      }
      ptx::wgmma_wait<0>();
      stages.release();
    }
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) ptx::pin_registers(sums[slab]);
  }

 private:
  static_assert(kRecords == 1);

  /// Of half a record of each slab, which takes two products.
  struct Operands {
    u32 survivors[kSlabs][2][4];
    u32 positions[kSlabs];
  };

  static PW_INLINE void unpack(const SparseInt4Record (&records)[kSlabs], int half, Operands& set) {
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      set.positions[slab] = records[slab].positions(half);
      PW_UNROLL
      for (int i = 0; i < 2; ++i) {
        records[slab].unpack((2 * half) + i, set.survivors[slab][i]);
        ptx::pin_registers(set.survivors[slab][i]);
      }
    }
    ptx::pin_registers(set.positions);
  }

  static PW_INLINE void start_half(Sums& sums, const Operands& set, Stage stage, int half,
                                   bool accumulate) {
    constexpr Element kType = element_of(kConfig.form.type);
    ptx::wgmma_fence();
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      ptx::wgmma_sparse<kType, 0>(sums[slab], set.survivors[slab][0],
                                  stage.tokens().descriptor(4 * half), set.positions[slab],
                                  accumulate);
      ptx::wgmma_sparse<kType, 1>(sums[slab], set.survivors[slab][1],
                                  stage.tokens().descriptor((4 * half) + 2), set.positions[slab],
                                  true);
    }
    ptx::wgmma_commit();
  }
};

PW_KERNEL(gemm_hopper, kThreads, kConfig.shape.blocks_per_sm, HopperArgs) {
  run_hopper<SparseInt4Weights>(args);
}

}  // namespace pagewarp::gemm
