// The portable kernel for 4-bit and 8-bit weights. Each panel of the activations meets half a
// record.
#pragma once

#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "gemm/kernels/packed_operands.cuh"
#include "gemm/kernels/portable.cuh"
#include "gemm/kernels/portable_records.cuh"
#include "gemm/kernels/portable_stage.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

struct IntegerWeights : RecordWeights {
  using Sum = float;

  static PW_INLINE void multiply(const Problem& /*problem*/, const Work& /*work*/, int /*step*/,
                                 Stage stage, Sums<float>& sums) {
    PackedHalf halves[kSlabs];
    PW_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      PW_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int channel = first_channel_of_warp() + (16 * slab);
        halves[slab].load(record(stage, channel, panel / 2), panel % 2, record_thread(channel));
      }
      PW_UNROLL
      for (int slice = 0; slice < PackedHalf::kSlices; ++slice) {
        u32 a[kSlabs][4];
        PW_UNROLL
        for (int slab = 0; slab < kSlabs; ++slab) halves[slab].unpack(slice, a[slab]);
        multiply_slice(stage, (panel * PackedHalf::kSlices) + slice, a, sums);
      }
    }
  }

 private:
  static PW_INLINE void multiply_slice(Stage stage, int slice, const u32 (&a)[kSlabs][4],
                                       Sums<float>& sums) {
    constexpr Element kType = element_of(kConfig.form.type);
    PW_UNROLL
    for (int token = 0; token < kTileTokens; token += 16) {
      u32 b[4];
      stage.load_tokens(b, token, slice);
      PW_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        ptx::mma<kType>(&sums[slab][token / 2], a[slab], b[0], b[1]);
        ptx::mma<kType>(&sums[slab][(token / 2) + 4], a[slab], b[2], b[3]);
      }
    }
  }
};

PW_KERNEL(gemm_portable, kThreads, kConfig.shape.blocks_per_sm, RunArgs) {
  run_portable<IntegerWeights>(args);
}

}  // namespace pagewarp::gemm
