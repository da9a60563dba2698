// The Hopper kernel for FP8 with scales for blocks of 128. A panel is one block of the depth.
#pragma once

#include "device/block_scan.cuh"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/thread.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/hopper.cuh"
#include "gemm/kernels/hopper_rows.cuh"
#include "gemm/kernels/hopper_runs.cuh"
#include "gemm/kernels/hopper_stages.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

// All the channels that a warpgroup has are in one block.
static_assert(kScaleBlock % (kTokenRows ? kColumns : 64 * kSlabs) == 0);

/// One for each token, then one for each of up to four blocks of channels.
PW_INLINE SharedArray<float> scales_of(Stage stage, int panel) {
  return {stage.weights() + WeightRows::kBytes + (4 * panel * (kTileTokens + 4))};
}

class BlockScales {
 public:
  BlockScales() = default;

  PW_INLINE BlockScales(Stage stage, int first_row, int panel) {
    const SharedArray<float> scales = scales_of(stage, panel);
    const float of_channels = scales[kTileTokens + (kTokenRows ? 0 : first_row / kScaleBlock)];
    const int row = first_row + ((ptx::thread_index() & 96) >> 1) + quad_index();
    PW_UNROLL
    for (int i = 0; i < kFactors; i += 2) {
      if constexpr (kTokenRows) {
        factors_[i] = scales[row + (32 * i)] * of_channels;
        factors_[i + 1] = scales[row + (32 * i) + 8] * of_channels;
      } else {
        const auto pair =
            ptx::load_shared<Vector<float, 2>>(scales.address((4 * i) + (2 * lane_in_quad())));
        factors_[i] = pair.at[0] * of_channels;
        factors_[i + 1] = pair.at[1] * of_channels;
      }
    }
  }

  [[nodiscard]] PW_INLINE float of(int slab, int i) const {
    return factors_[kTokenRows ? (2 * slab) + half_of(i) : (2 * (i / 4)) + (i % 2)];
  }

 private:
  /// One for each token of which a thread has sums.
  static constexpr int kFactors = kTokenRows ? 2 * kSlabs : kColumns / 4;

  float factors_[kFactors];
};

struct BlockScaledWeights : RowWeights {
  using Sum = float;
  static constexpr bool kCopiesScales = true;

  static PW_INLINE void copy_scales(const Problem& problem, const Work& work, StageRing& ring) {
    const Strided<float>& scales = problem.token_block_scales;
    const bool in_fours = scales.stride == 1 &&
                          (scales.depth_stride | work.tokens.count) % 4 == 0 &&
                          reinterpret_cast<u64>(scales.at(0, work.tokens.first)) % 16 == 0;
    if (in_fours) {
      copy_scales_by<4>(problem, work, ring);
    } else {
      copy_scales_by<1>(problem, work, ring);
    }
  }

  static PW_INLINE void multiply(const RunArgs& /*args*/, const Work& work, int first_row,
                                 Stages& stages, float (&sums)[kSlabs][kColumns / 2]) {
    Runs<BlockScales>(first_row, stages, sums).multiply(work.steps);
  }

 private:
  /// A lane copies `kRun` adjacent tokens' scales at a time.
  template <int kRun>
  static PW_INLINE void copy_scales_by(const Problem& problem, const Work& work, StageRing& ring) {
    const int first = lane_index() * kRun;
    const int channel = work.first_channel + (lane_index() * kScaleBlock);
    int block = work.first_step * kPanels;
    const float* of_tokens = problem.token_block_scales.at(0, work.tokens.first + first, block);
    const float* of_channel =
        problem.channel_block_scales.at(work.tokens.expert, channel / kScaleBlock, block);
    PW_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      ring.wait_until_empty();
      PW_UNROLL
      for (int panel = 0; panel < kPanels; ++panel, ++block) {
        const bool in_depth = block * kScaleBlock < problem.depth;
        const SharedArray<float> scales = scales_of(ring.tile(), panel);
        PW_UNROLL
        for (int later = 0; later < kTileTokens; later += 32 * kRun) {
          if (first + later >= kTileTokens) break;
          const bool exists = in_depth && first + later < work.tokens.count;
          if constexpr (kRun == 4) {
            ptx::copy_async(scales.address(first + later), of_tokens + later, exists);
          } else {
            ptx::copy_async_word(scales.address(first + later),
                                 of_tokens + (later * problem.token_block_scales.stride), exists);
          }
        }
        if (lane_index() < ceil_div(kTileChannels, kScaleBlock)) {
          ptx::copy_async_word(scales.address(kTileTokens + lane_index()), of_channel,
                               in_depth && channel < problem.channels);
        }
        of_tokens += problem.token_block_scales.depth_stride;
        of_channel += problem.channel_block_scales.depth_stride;
      }
      ring.publish_after_copies();
    }
  }
};

PW_KERNEL(gemm_hopper, kThreads, kConfig.shape.blocks_per_sm, HopperArgs) {
  if (ptx::thread_index() == 32) ptx::prefetch_tensor_map(args.weight_map);
  run_hopper<BlockScaledWeights>(args);
}

}  // namespace pagewarp::gemm
