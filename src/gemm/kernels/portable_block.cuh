// The portable kernel for FP8 with scales for blocks of 128. A panel is one block of the depth.
#pragma once

#include "device/block_scan.cuh"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "gemm/kernels/portable.cuh"
#include "gemm/kernels/portable_epilogue.cuh"
#include "gemm/kernels/portable_rows.cuh"
#include "gemm/kernels/portable_stage.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

// All the channels of a warp are in one block, and each scale has a thread to copy it.
static_assert(kScaleBlock % kTileChannels == 0 && kTileTokens < kThreads);

struct BlockScaledWeights {
  using Sum = float;

  static PW_INLINE void load(const Problem& problem, const Work& work, int step, Stage stage) {
    copy_weight_rows(problem, work, step, stage);
    const int thread = ptx::thread_index();
    if (thread > kTileTokens) return;
    const bool of_channels = thread == kTileTokens;
    PW_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const int block = (step * kPanels) + panel;
      const float* source =
          of_channels ? problem.channel_block_scales.at(work.tokens.expert,
                                                        work.first_channel / kScaleBlock, block)
                      : problem.token_block_scales.at(0, work.tokens.first + thread, block);
      ptx::copy_async_word(
          scales_of(stage, panel).address(thread), source,
          block * kScaleBlock < problem.depth && (of_channels || thread < work.tokens.count));
    }
  }

  static PW_INLINE void multiply(const Problem& /*problem*/, const Work& /*work*/, int /*step*/,
                                 Stage stage, Sums<float>& sums) {
    PW_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      Sums<float> block{};
      multiply_panel(stage, panel, block);
      const SharedArray<float> scales = scales_of(stage, panel);
      const float of_channels = scales[kTileTokens];
      PW_UNROLL
      for (int i = 0; i < kTileTokens / 2; ++i) {
        const float factor = scales[token_of_thread((2 * (i / 4)) + (i % 2))] * of_channels;
        PW_UNROLL
        for (int slab = 0; slab < kSlabs; ++slab) {
          sums[slab][i] = ptx::fma(block[slab][i], factor, sums[slab][i]);
        }
      }
    }
  }

 private:
  /// One for each token, then that of the tile's channels.
  static PW_INLINE SharedArray<float> scales_of(Stage stage, int panel) {
    return {stage.weights() + WeightRows::kBytes + (4 * panel * (kTileTokens + 4))};
  }
};

PW_KERNEL(gemm_portable, kThreads, kConfig.shape.blocks_per_sm, RunArgs) {
  run_portable<BlockScaledWeights>(args);
}

}  // namespace pagewarp::gemm
