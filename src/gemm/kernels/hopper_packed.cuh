// The Hopper kernel for 4-bit and 8-bit weights.
//
// Weights are the A operands, in registers. Each panel of the activations meets half a record. Two
// sets of operands take turns, so that one is unpacked while the tensor cores read the other.
#pragma once

#include "device/ptx/thread.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/types.h"
#include "gemm/kernels/hopper.cuh"
#include "gemm/kernels/hopper_records.cuh"
#include "gemm/kernels/hopper_stages.cuh"
#include "gemm/kernels/packed_operands.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

struct IntegerWeights : RecordWeights {
  using Sum = float;
  static constexpr bool kCopiesScales = false;

  static PW_INLINE void multiply(const RunArgs& /*args*/, const Work& work, int first_row,
                                 Stages& stages, float (&sums)[kSlabs][kColumns / 2]) {
    Operands operands[2];
    PW_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      const Stage stage = stages.take();
      PW_NO_UNROLL  // Unrolled, ptxas would serialise the products.
          for (int index = 0; index < kRecords; ++index) {
        PackedHalf halves[kSlabs];
        load_half(stage, first_row, index, 0, halves);
        unpack(halves, operands[0]);
        start_half(sums, operands[0], stage, 2 * index, step > 0 || index > 0);
        load_half(stage, first_row, index, 1, halves);
        ptx::wgmma_wait<1>();
        if (index == 0 && step > 0) stages.release();
        unpack(halves, operands[1]);
        start_half(sums, operands[1], stage, (2 * index) + 1, true);
        ptx::wgmma_wait<1>();
      }
    }
    ptx::wgmma_wait<0>();
    stages.release();
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) ptx::pin_registers(sums[slab]);
  }

 private:
  static constexpr int kSlices = PackedHalf::kSlices;
  using Operands = u32[kSlabs * kSlices][4];

  static PW_INLINE void load_half(Stage stage, int first_row, int index, int half,
                                  PackedHalf (&halves)[kSlabs]) {
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      halves[slab].load(record(stage, first_row, (slab * kRecords) + index), half,
                        ptx::thread_index() & 127);
    }
  }

  static PW_INLINE void unpack(const PackedHalf (&halves)[kSlabs], Operands& operands) {
    PW_UNROLL
    for (int i = 0; i < kSlabs * kSlices; ++i) halves[i % kSlabs].unpack(i / kSlabs, operands[i]);
    PW_UNROLL
    for (int i = 0; i < kSlabs * kSlices; ++i) ptx::pin_registers(operands[i]);
  }

  static PW_INLINE void start_half(float (&sums)[kSlabs][kColumns / 2], const Operands& operands,
                                   Stage stage, int panel, bool accumulate) {
    const TokenRows tokens{stage.tokens().base + (panel * TokenRows::kPanelBytes)};
    ptx::wgmma_fence();
    PW_UNROLL
    for (int i = 0; i < kSlabs * kSlices; ++i) {
      const int slice = i / kSlabs;
      ptx::wgmma<element_of(kConfig.form.type), false>(
          sums[i % kSlabs], operands[i], tokens.descriptor(slice), accumulate || slice > 0);
    }
    ptx::wgmma_commit();
  }
};

PW_KERNEL(gemm_hopper, kThreads, kConfig.shape.blocks_per_sm, HopperArgs) {
  run_hopper<IntegerWeights>(args);
}

}  // namespace pagewarp::gemm
