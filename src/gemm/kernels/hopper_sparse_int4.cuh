// The Hopper kernel for 2:4 sparse 4-bit weights.
//
// The survivors are the A operands, in registers. Two sets of operands take turns, so that one is
// unpacked while the tensor cores read the other.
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
    Operands operands[2];
    PW_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      const Stage stage = stages.take();
      SparseInt4Record records[kSlabs];
      load_records(stage, first_row, 0, records);
      PW_UNROLL
      for (int panel = 0; panel < kPanels; panel += kSetPanels) {
        Operands& set = operands[panel / kSetPanels % 2];
        unpack(records, panel, set);
        start_products(sums, set, stage, panel, step > 0 || panel > 0);
        const int next = panel + kSetPanels;
        if (next < kPanels && next % 2 == 0) load_records(stage, first_row, next / 2, records);
        ptx::wgmma_wait<1>();
        if (panel == 0 && step > 0) stages.release();
      }
    }
    ptx::wgmma_wait<0>();
    stages.release();
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) ptx::pin_registers(sums[slab]);
  }

 private:
  /// A step has an even number of sets.
  static constexpr int kSetPanels = kPanels % 4 == 0 ? 2 : 1;

  /// By panel, then by slab. A panel takes two products.
  struct Operands {
    u32 survivors[kSetPanels * kSlabs][2][4];
    u32 positions[kSetPanels * kSlabs];
  };

  static PW_INLINE void load_records(Stage stage, int first_row, int index,
                                     SparseInt4Record (&records)[kSlabs]) {
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      records[slab].load(record(stage, first_row, (slab * kRecords) + index),
                         ptx::thread_index() & 127);
    }
  }

  static PW_INLINE void unpack(const SparseInt4Record (&records)[kSlabs], int first_panel,
                               Operands& set) {
    PW_UNROLL
    for (int i = 0; i < kSetPanels * kSlabs; ++i) {
      const int half = (first_panel + (i / kSlabs)) % 2;
      set.positions[i] = records[i % kSlabs].positions(half);
      PW_UNROLL
      for (int j = 0; j < 2; ++j) records[i % kSlabs].unpack((2 * half) + j, set.survivors[i][j]);
    }
    PW_UNROLL
    for (int i = 0; i < 2 * kSetPanels * kSlabs; ++i)
      ptx::pin_registers(set.survivors[i / 2][i % 2]);
    ptx::pin_registers(set.positions);
  }

  static PW_INLINE void start_products(Sums& sums, const Operands& set, Stage stage,
                                       int first_panel, bool accumulate) {
    constexpr Element kType = element_of(kConfig.form.type);
    ptx::wgmma_fence();
    PW_UNROLL
    for (int i = 0; i < kSetPanels * kSlabs; ++i) {
      const int slice = 4 * (first_panel + (i / kSlabs));
      ptx::wgmma_sparse<kType, 0>(sums[i % kSlabs], set.survivors[i][0],
                                  stage.tokens().descriptor(slice), set.positions[i],
                                  accumulate || i >= kSlabs);
      ptx::wgmma_sparse<kType, 1>(sums[i % kSlabs], set.survivors[i][1],
                                  stage.tokens().descriptor(slice + 2), set.positions[i], true);
    }
    ptx::wgmma_commit();
  }
};

PW_KERNEL(gemm_hopper, kThreads, kConfig.shape.blocks_per_sm, HopperArgs) {
  run_hopper<SparseInt4Weights>(args);
}

}  // namespace pagewarp::gemm
