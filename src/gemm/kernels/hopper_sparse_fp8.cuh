// The Hopper kernel for 2:4 sparse FP8 weights. The survivors stay in shared memory.
//
// FP8 products keep only about 14 bits of their sums. So the tensor cores sum two records at a
// time, and those sums are added up in ordinary registers.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/ptx/wgmma_sparse.cuh"
#include "device/types.h"
#include "gemm/kernels/hopper.cuh"
#include "gemm/kernels/hopper_records.cuh"
#include "gemm/kernels/hopper_stages.cuh"
#include "gemm/kernels/packed_layout.h"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/sparse_layout.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

struct SparseFp8Weights : RecordWeights {
  using Sum = float;
  using Sums = float[kSlabs][kColumns / 2];
  static constexpr bool kCopiesScales = false;
  static_assert(kRecords <= 2);

  static PW_INLINE void multiply(const RunArgs& /*args*/, const Work& work, int first_row,
                                 Stages& stages, Sums& sums) {
    constexpr int kStepsAtOnce = 2 / kRecords;
    PW_UNROLL
    for (int i = 0; i < kSlabs * kColumns / 2; ++i) sums[i % kSlabs][i / kSlabs] = 0;
    PW_NO_UNROLL
    for (int left = work.steps; left >= kStepsAtOnce; left -= kStepsAtOnce) {
      add_steps<kStepsAtOnce>(first_row, stages, sums);
    }
    if constexpr (kStepsAtOnce > 1) {
      if (work.steps % 2 != 0) add_steps<1>(first_row, stages, sums);
    }
  }

 private:
  static constexpr int kSlabsAtOnce = kSlabs * kColumns <= 128 ? kSlabs : 1;
  using Positions = u32[2 * kRecords];  ///< Of a slab's step: one for each 64 of the depth.

  static PW_INLINE void load_positions(Stage stage, int row, Positions& positions) {
    constexpr int kPositions = RecordLayout::of(kConfig.form).positions();
    PW_UNROLL
    for (int i = 0; i < kRecords; ++i) {
      const auto words = ptx::load_shared<Vector<u32, 2>>(record(stage, row, i) + kPositions +
                                                          (8 * (ptx::thread_index() & 127)));
      positions[2 * i] = words.at[0];
      positions[(2 * i) + 1] = words.at[1];
    }
  }

  static PW_INLINE void start_step(float (&sums)[kColumns / 2], Stage stage, int row,
                                   const Positions& positions, bool accumulate) {
    constexpr u64 kStrideOfEightRows = u64{128 / 16} << 32;
    const u32 start = (record(stage, row, 0) >> 4) & 0x3FFF;  // Without the rank in the cluster.
    PW_UNROLL
    for (int i = 0; i < 2 * kRecords; ++i) {
      const int offset = (i / 2 * kRecordBytes) + fp8_survivor_byte(0, 32 * (i % 2));
      const u32 constant = (offset >> 4) + ((kSurvivorColumnBytes >> 4) << 16);
      ptx::wgmma_sparse_e4m3(sums, kStrideOfEightRows | (start + constant),
                             stage.tokens().descriptor(2 * i), positions[i], accumulate || i > 0);
    }
  }

  template <int kSteps>
  static PW_INLINE void add_steps(int first_row, Stages& stages, Sums& sums) {
    Stage held[kSteps];
    Positions positions[kSlabs][kSteps];
    PW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      held[step] = stages.take();
      PW_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        load_positions(held[step], first_row + (64 * slab), positions[slab][step]);
      }
    }
    PW_UNROLL
    for (int i = 0; i < kSlabs * kSteps; ++i) ptx::pin_registers(positions[i / kSteps][i % kSteps]);
    PW_UNROLL
    for (int first = 0; first < kSlabs; first += kSlabsAtOnce) {
      float parts[kSlabsAtOnce][kColumns / 2];
      ptx::wgmma_fence();
      PW_UNROLL
      for (int i = 0; i < kSlabsAtOnce * kSteps; ++i) {
        const int slab = first + (i / kSteps);
        const int step = i % kSteps;
        start_step(parts[i / kSteps], held[step], first_row + (64 * slab), positions[slab][step],
                   step > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      PW_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (first + kSlabsAtOnce == kSlabs) stages.release();
      }
      PW_UNROLL
      for (int i = 0; i < kSlabsAtOnce; ++i) add(parts[i], sums[first + i]);
    }
  }

  static PW_INLINE void add(float (&part)[kColumns / 2], float (&sums)[kColumns / 2]) {
    ptx::pin_registers(part);
    PW_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) sums[i] += part[i];
    ptx::pin_registers(sums);
  }
};

PW_KERNEL(gemm_hopper, kThreads, kConfig.shape.blocks_per_sm, HopperArgs) {
  run_hopper<SparseFp8Weights>(args);
}

}  // namespace pagewarp::gemm
