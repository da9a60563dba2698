// Weights that are rows of the activations' type: both operands stay in shared memory.
#pragma once

#include "device/ptx/tma.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/ptx/wgmma_int8.cuh"
#include "device/tile.cuh"
#include "device/types.h"
#include "gemm/kernels/hopper_gate.cuh"
#include "gemm/kernels/hopper_loader.cuh"
#include "gemm/kernels/hopper_stages.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

using WeightRows = Tile<kTileChannels, kPanels * 128>;

/// The loading half of such a format.
struct RowWeights {
  static PW_INLINE int bytes(const HopperArgs& /*args*/, const Work& /*work*/, int /*step*/) {
    return WeightRows::kBytes;
  }

  static PW_INLINE void load(const HopperArgs& args, const Work& work, const WeightLoad& load) {
    PW_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      PW_UNROLL
      for (int slab = 0; slab < (kGated ? kTileChannels / 64 : 1); ++slab) {
        ptx::tma_load(load.target + (panel * WeightRows::kPanelBytes) + (slab * 64 * 128),
                      args.weight_map, ((load.step * kPanels) + panel) * kPanelDepth,
                      kGated ? gated_channel(args.run.problem, work, slab) : work.first_channel,
                      work.tokens.expert, 0, load.barrier, load.policy);
      }
    }
  }

  static PW_INLINE void prefetch(const HopperArgs& args, const Work& work, int step, u64 policy) {
    PW_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_prefetch(args.weight_map, ((step * kPanels) + panel) * kPanelDepth,
                        work.first_channel, 0, 0, policy);
    }
  }
};

/// Starts the products of one panel of the slab at `row`.
template <class Sum>
PW_INLINE void start_panel(Sum (&sums)[kColumns / 2], Stage stage, int row, int panel,
                           bool accumulate) {
  const WeightRows weights{stage.weights()};
  PW_UNROLL
  for (int step = 4 * panel; step < 4 * (panel + 1); ++step) {
    const u64 a = kTokenRows ? stage.tokens().descriptor(step, row) : weights.descriptor(step, row);
    const u64 b = kTokenRows ? weights.descriptor(step) : stage.tokens().descriptor(step);
    if constexpr (kConfig.form.type == Operand::kI8) {
      ptx::wgmma_int8(sums, a, b, accumulate || step % 4 > 0);
    } else {
      ptx::wgmma<element_of(kConfig.form.type), false>(sums, a, b, accumulate || step % 4 > 0);
    }
  }
}

}  // namespace pagewarp::gemm
