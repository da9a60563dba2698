// The portable kernel for weights of the activations' own type.
#pragma once

#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "gemm/kernels/portable.cuh"
#include "gemm/kernels/portable_rows.cuh"
#include "gemm/kernels/portable_stage.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

template <class AnySum>
struct PlainWeights {
  using Sum = AnySum;

  static PW_INLINE void load(const Problem& problem, const Work& work, int step, Stage stage) {
    copy_weight_rows(problem, work, step, stage);
  }

  static PW_INLINE void multiply(const Problem& /*problem*/, const Work& /*work*/, int /*step*/,
                                 Stage stage, Sums<Sum>& sums) {
    PW_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) multiply_panel(stage, panel, sums);
  }
};

template <Operand kType>
PW_INLINE void run_plain(const RunArgs& args) {
  if constexpr (kType == Operand::kI8) {
    run_portable<PlainWeights<int>>(args);
  } else {
    run_portable<PlainWeights<float>>(args);
  }
}

PW_KERNEL(gemm_portable, kThreads, kConfig.shape.blocks_per_sm, RunArgs) {
  run_plain<kConfig.form.type>(args);
}

}  // namespace pagewarp::gemm
