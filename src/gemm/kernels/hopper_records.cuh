// The loading half of every packed format on Hopper. A stage has each slab's records in turn.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/ptx/tma.cuh"
#include "device/types.h"
#include "gemm/kernels/hopper_gate.cuh"
#include "gemm/kernels/hopper_loader.cuh"
#include "gemm/kernels/hopper_stages.cuh"
#include "gemm/kernels/packed_layout.h"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

static_assert(!kTokenRows && kConfig.step_depth() % kRecordDepth == 0);

struct RecordWeights {
  static constexpr int kRecordBytes = RecordLayout::of(kConfig.form).bytes();
  static constexpr int kRecords = kConfig.step_depth() / kRecordDepth;  ///< Of a slab's step.
  static constexpr int kSlabBytes = kRecords * kRecordBytes;
  static constexpr int kTileSlabs = kTileChannels / kSlabChannels;

  /// Of the slab at `row` of the tile.
  static PW_INLINE ptx::SharedAddress record(Stage stage, int row, int index) {
    return stage.weights() + (row / kSlabChannels * kSlabBytes) + (index * kRecordBytes);
  }

  static PW_INLINE int bytes(const HopperArgs& /*args*/, const Work& /*work*/, int /*step*/) {
    return kTileSlabs * kSlabBytes;
  }

  /// Past the last slab or record it repeats the last. Those sums are dropped, or meet activations
  /// of zero.
  static PW_INLINE void load(const HopperArgs& args, const Work& work, const WeightLoad& load) {
    const Problem& problem = args.run.problem;
    const int records = ceil_div(problem.depth, kRecordDepth);
    const int last_slab = (problem.channels - 1) / kSlabChannels;
    const int first = load.step * kRecords;
    const u8* matrix = problem.weights + (work.tokens.expert * problem.expert_stride);
    const auto copy = [&](int slab, int index, int count) {
      const i64 stored_slab = lesser(kGated ? gated_channel(problem, work, slab) / kSlabChannels
                                            : (work.first_channel / kSlabChannels) + slab,
                                     last_slab);
      const i64 stored = (stored_slab * records) + lesser(first + index, records - 1);
      ptx::tma_copy(load.target + (slab * kSlabBytes) + (index * kRecordBytes),
                    matrix + (stored * kRecordBytes), count * kRecordBytes, load.barrier,
                    load.policy);
    };
    if (kRecords == 1 || first + kRecords <= records) {
      PW_UNROLL
      for (int slab = 0; slab < kTileSlabs; ++slab) copy(slab, 0, kRecords);
    } else {
      PW_NO_UNROLL
      for (int i = 0; i < kTileSlabs * kRecords; ++i) copy(i / kRecords, i % kRecords, 1);
    }
  }

  static PW_INLINE void prefetch(const HopperArgs& args, const Work& work, int step, u64 policy) {
    const Problem& problem = args.run.problem;
    const int records = ceil_div(problem.depth, kRecordDepth);
    const int first = step * kRecords;
    PW_UNROLL
    for (int channel = 0; channel < kTileChannels; channel += kSlabChannels) {
      if (work.first_channel + channel >= problem.channels) break;
      const i64 stored = (i64{(work.first_channel + channel) / kSlabChannels} * records) + first;
      ptx::tma_prefetch(problem.weights + (stored * kRecordBytes),
                        lesser(kRecords, records - first) * kRecordBytes, policy);
    }
  }
};

}  // namespace pagewarp::gemm
