// The main loop of every product on Hopper.
//
// Blocks are persistent, unless a cluster adds up their splits. A loading warpgroup fills a ring of
// stages by TMA, and runs ahead into the next tile. Each other warpgroup multiplies its own slabs
// of rows, and writes them. With few tokens the weights are the rows, so that little is padding.
//
// A format of weights is a struct with:
//   Sum            float or int
//   kCopiesScales  whether it has `copy_scales(problem, work, ring)`, in which a warp adds to each
//                  of a tile's stages with cp.async
//   bytes(args, work, step)       what `load` will bring
//   load(args, work, WeightLoad)  one thread starts a step's weights
//   prefetch(args, work, step, policy)  one thread asks L2 for them; not for experts
//   multiply(args, work, first_row, stages, sums)
//                  a warpgroup takes and releases `work.steps` stages, and sets the sums of the
//                  slabs from `first_row` of the tile
#pragma once

#include "device/ptx/cluster.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/tma.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/hopper_cluster_sum.cuh"
#include "gemm/kernels/hopper_epilogue.cuh"
#include "gemm/kernels/hopper_gate.cuh"
#include "gemm/kernels/hopper_gather.cuh"
#include "gemm/kernels/hopper_loader.cuh"
#include "gemm/kernels/hopper_stages.cuh"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

constexpr int kThreads = kLayout.threads();
constexpr int kMathWarps = kLayout.math_warps();

constexpr bool kMovesRegisters = kConfig.shape.warpgroups > 1 && kConfig.shape.blocks_per_sm == 1;
// A gather keeps an offset for every eighth token. Packed weights cannot spare it more registers.
constexpr int kGatherRegisters = kGathers && kConfig.form.weights == Weights::kPlain ? 16 : 0;
constexpr int kLoaderRegisters = kConfig.shape.warpgroups == 2 ? 40 + kGatherRegisters : 32;
constexpr int kMathRegisters =
    (((65536 / kThreads / 8 * 8) * (kConfig.shape.warpgroups + 1)) - kLoaderRegisters) /
    kConfig.shape.warpgroups / 8 * 8;

template <class Format>
PW_INLINE void multiply_tiles(const RunArgs& args, int warp) {
  constexpr int kStaging = kLayout.staging();
  constexpr int kWarpStaging = kLayout.staging_bytes();
  const int first_row = warp / 4 * kSlabs * 64;
  const auto row_of = [&](int slab) { return first_row + (64 * slab) + (16 * (warp % 4)); };
  const ptx::SharedAddress staging = ptx::shared_base() + kStaging + (warp * kWarpStaging);
  Stages stages;
  TermRing terms = term_ring();
  for_each_work(args, [&](const Work& work) {
    typename Format::Sum sums[kSlabs][kColumns / 2];
    Format::multiply(args, work, first_row, stages, sums);
    if constexpr (kGated) {
      write_gated(args.problem, work, {staging, 16 * warp}, sums);
    } else if constexpr (kGrouped) {
      PW_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab)
        write_bare(args.problem, work, {staging, row_of(slab)}, sums[slab]);
    } else if (args.leaves_partials(work)) {
      PW_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) write_partial(args, work, row_of(slab), sums[slab]);
    } else {
      if constexpr (kMaySumInCluster) {
        if (work.part >= 0 && !ClusterSum::add(args.division.splits, work.split, warp, sums))
          return;
      }
      terms.wait_until_full();
      PW_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab)
        RowWriter(terms.tile(), staging, row_of(slab)).write(args.problem, work, sums[slab]);
      terms.release();
    }
  });
}

template <class Format>
PW_INLINE void run_hopper(const HopperArgs& args) {
  if (ptx::thread_index() == 0) {
    constexpr int kCopyingThreads = kGathers ? kGatherThreads : (Format::kCopiesScales ? 32 : 0);
    stage_ring().initialize(1, kMathWarps * kCluster, kCopyingThreads);
    term_ring().initialize(1, kMathWarps);
    if (kMaySumInCluster && args.run.sums_in_cluster) ClusterSum::initialize(args.run.division);
    ptx::fence_mbarrier_init();
    if constexpr (!kGathers) ptx::prefetch_tensor_map(args.token_map);
  }
  if constexpr (!kGrouped) {
    if (ptx::thread_index() == kThreads - 32) prefetch_weights<Format>(args);
  }
  if constexpr (kCluster > 1) {
    ptx::sync_cluster();
  } else {
    ptx::sync_block();
  }
  const int warp = warp_index();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  if (warp < kMathWarps) {
    if constexpr (kMovesRegisters) ptx::grow_registers<kMathRegisters>();
    multiply_tiles<Format>(args.run, warp);
  } else {
    if constexpr (kMovesRegisters) ptx::shrink_registers<kLoaderRegisters>();
    if (warp == kMathWarps) {
      load_stages<Format>(args);
    } else if (warp == kMathWarps + 1) {
      if constexpr (!kGrouped) load_terms(args.run);
    } else if constexpr (kGathers) {
      gather_tokens(args);
    } else if constexpr (Format::kCopiesScales) {
      if (warp == kMathWarps + 2) copy_scales<Format>(args.run);
    }
  }
  // The other block may still be arriving at this one's barriers.
  if constexpr (kCluster > 1) ptx::sync_cluster();
}

}  // namespace pagewarp::gemm
