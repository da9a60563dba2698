// FP8 products keep only about 14 bits of their sums, so runs of 128 are added up in ordinary
// registers. A warpgroup's time is the chain from the end of one run to the start of its next.
//
// `Scales` is a struct with:
//   Scales(stage, first_row, panel)  reads the factors of a panel
//   of(slab, i)                      the factor of sum i
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/types.h"
#include "gemm/kernels/hopper_rows.cuh"
#include "gemm/kernels/hopper_stages.cuh"

namespace pagewarp::gemm {

template <class Scales>
class Runs {
 public:
  using Sums = float[kSlabs][kColumns / 2];

  PW_INLINE Runs(int first_row, Stages& stages, Sums& sums)
      : first_row_(first_row), stages_(stages), sums_(sums) {}

  PW_INLINE void multiply(int steps) {
    PW_UNROLL
    for (int i = 0; i < kSlabs * kColumns / 2; ++i) sums_[i % kSlabs][i / kSlabs] = 0;
    Run run;
    Stage stage = stages_.take();
    start(run, stage, 0);
    const auto finish_step = [&](bool more) {
      Scales scales;
      PW_UNROLL
      for (int i = 0; i < kStepRuns; ++i) {
        const bool ends_step = i + 1 == kStepRuns;
        if (i % kPanelRuns == 0) scales = {stage, first_row_, i / kPanelRuns};
        ptx::wgmma_wait<0>();
        if (ends_step) stages_.release();
        if (ends_step && more && kTakesEarly) stage = stages_.take();
        add(run, scales, i);
        if (ends_step && more && !kTakesEarly) stage = stages_.take();
        if (!ends_step || more) start(run, stage, (i + 1) % kStepRuns);
      }
    };
    PW_NO_UNROLL
    for (; steps > 1; --steps) finish_step(true);
    finish_step(false);
  }

 private:
  /// With the next stage in hand, ptxas works out its descriptors among the additions. That pays
  /// where the tensor cores are the limit. Smaller tiles wait for loads, and add meanwhile.
  static constexpr bool kTakesEarly = kConfig.shape.rows() > 128;
  /// Runs of this many slabs go together.
  static constexpr int kSlabsAtOnce = kSlabs * kColumns <= 128 ? kSlabs : 1;
  static constexpr int kPanelRuns = kSlabs / kSlabsAtOnce;
  static constexpr int kStepRuns = kPanels * kPanelRuns;
  using Run = float[kSlabsAtOnce][kColumns / 2];

  /// `index` counts the runs of a step, here and below.
  PW_INLINE void start(Run& run, Stage stage, int index) const {
    ptx::wgmma_fence();
    PW_UNROLL
    for (int i = 0; i < kSlabsAtOnce; ++i) {
      start_panel(run[i], stage, first_row_ + (64 * slab_of(index, i)), index / kPanelRuns, false);
    }
    ptx::wgmma_commit();
  }

  PW_INLINE void add(Run& run, const Scales& scales, int index) {
    PW_UNROLL
    for (int i = 0; i < kSlabsAtOnce; ++i) {
      const int slab = slab_of(index, i);
      ptx::pin_registers(run[i]);
      PW_UNROLL
      for (int j = 0; j < kColumns / 2; ++j)
        sums_[slab][j] = ptx::fma(run[i][j], scales.of(slab, j), sums_[slab][j]);
      ptx::pin_registers(sums_[slab]);
    }
  }

  static constexpr int slab_of(int index, int i) { return (index % kPanelRuns * kSlabsAtOnce) + i; }

  int first_row_;
  Stages& stages_;
  Sums& sums_;
};

}  // namespace pagewarp::gemm
