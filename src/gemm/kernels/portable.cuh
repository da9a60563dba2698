// The main loop of every product in the portable kernel set.
//
// Blocks are persistent. All threads fill a ring of stages with cp.async, and all multiply. One
// barrier in each step shows that its stage has landed, and that the stage before it is free.
//
// A format of weights is a struct with:
//   Sum                                   float or int
//   load(problem, work, step, stage)      the whole block starts copies to `stage.weights()`
//   multiply(problem, work, step, stage, sums)
//                                         each warp adds the step's products to its sums
// One object of it is value-initialised for each tile, so it may keep state from step to step.
#pragma once

#include "device/ptx/cp_async.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/portable_epilogue.cuh"
#include "gemm/kernels/portable_stage.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

template <class Format>
PW_INLINE void multiply_tile(const Problem& problem, const Work& work,
                             Sums<typename Format::Sum>& sums) {
  constexpr int kStages = kConfig.shape.stages;
  const RowSource tokens{problem.activations + (work.tokens.first * problem.token_stride),
                         problem.token_stride, work.tokens.count};
  Format format{};
  const auto load = [&](int index) {
    if (index < work.steps) {
      const Stage stage = Stage::at(index % kStages);
      format.load(problem, work, work.first_step + index, stage);
      tokens.copy(problem, work.first_step + index, stage.tokens());
    }
    ptx::commit_copies();
  };
  PW_NO_UNROLL
  for (int index = 0; index < kStages - 1; ++index) load(index);
  PW_NO_UNROLL
  for (int index = 0; index < work.steps; ++index) {
    ptx::wait_copies<kStages - 2>();
    ptx::sync_block();
    load(index + kStages - 1);
    format.multiply(problem, work, work.first_step + index, Stage::at(index % kStages), sums);
  }
  ptx::sync_block();  // The next tile's copies overwrite every stage.
}

template <class Format>
PW_INLINE void run_portable(const RunArgs& args) {
  constexpr Config kCopy = kConfig;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int turns = args.division.turns(kCopy, args.problem, LoadGlobal{});
  PW_NO_UNROLL
  for (int turn = ptx::block_index(); turn < turns; turn += args.division.clusters) {
    const Work work = args.division.work(kCopy, args.problem, turn, 0, LoadGlobal{});
    Sums<typename Format::Sum> sums{};
    multiply_tile<Format>(args.problem, work, sums);
    if (work.part >= 0) {
      write_partials(args, work, sums);
    } else {
      write_outputs(args.problem, work, sums);
    }
  }
}

}  // namespace pagewarp::gemm
