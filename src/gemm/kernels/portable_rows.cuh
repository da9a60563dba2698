// Weights that are rows of the activations' type, in the portable kernel.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/mma.cuh"
#include "device/tile.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/portable_stage.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

using WeightRows = Tile<kTileChannels, kPanels * 128>;

PW_INLINE void copy_weight_rows(const Problem& problem, const Work& work, int step, Stage stage) {
  const RowSource source{problem.weights + (work.tokens.expert * problem.expert_stride) +
                             (work.first_channel * problem.channel_stride),
                         problem.channel_stride, problem.channels - work.first_channel};
  source.copy(problem, step, WeightRows{stage.weights()});
}

template <int kHalf>
PW_INLINE u32 f16_pair(u32 word) {
  return widen_pair<Element::kE4M3, Element::kF16, kHalf>(word);
}

/// Adds the products of 32 bytes of 16 channels and of 8 tokens. Widening e4m3 reorders the depth,
/// but in the same way for both.
template <class Sum>
PW_INLINE void multiply_slice(Sum* sums, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (kConfig.form.type == Operand::kI8) {
    ptx::mma_int8(sums, a, b0, b1);
  } else if constexpr (kConfig.form.type == Operand::kE4M3) {
    PW_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const u32 wide[4] = {f16_pair<0>(a[i]), f16_pair<0>(a[i + 1]), f16_pair<1>(a[i]),
                           f16_pair<1>(a[i + 1])};
      const u32 b = i == 0 ? b0 : b1;
      ptx::mma<Element::kF16>(sums, wide, f16_pair<0>(b), f16_pair<1>(b));
    }
  } else {
    ptx::mma<element_of(kConfig.form.type)>(sums, a, b0, b1);
  }
}

template <class Sum>
PW_INLINE void multiply_panel(Stage stage, int panel, Sums<Sum>& sums) {
  const ptx::SharedAddress own = WeightRows{stage.weights()}.chunk(
      first_channel_of_warp() + (lane_index() & 15), lane_index() >> 4);
  PW_UNROLL
  for (int slice = 4 * panel; slice < 4 * (panel + 1); ++slice) {
    u32 a[kSlabs][4];
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      ptx::load_matrices(a[slab], WeightRows::moved(own, 16 * slab, 2 * slice));
    }
    PW_UNROLL
    for (int token = 0; token < kTileTokens; token += 16) {
      u32 b[4];
      stage.load_tokens(b, token, slice);
      PW_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        multiply_slice(&sums[slab][token / 2], a[slab], b[0], b[1]);
        multiply_slice(&sums[slab][(token / 2) + 4], a[slab], b[2], b[3]);
      }
    }
  }
}

}  // namespace pagewarp::gemm
