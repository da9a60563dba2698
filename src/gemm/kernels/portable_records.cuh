// The loading half of every packed format in the portable kernel. A stage has each slab's records
// in turn.
#pragma once

#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/packed_layout.h"
#include "gemm/kernels/portable_stage.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

static_assert(kConfig.step_depth() % kRecordDepth == 0);

struct RecordWeights {
  static constexpr int kRecordBytes = RecordLayout::of(kConfig.form).bytes();
  static constexpr int kRecords = kConfig.step_depth() / kRecordDepth;  ///< Of a slab's step.
  static constexpr int kSlabBytes = kRecords * kRecordBytes;

  /// Of the slab that has this channel of the tile.
  static PW_INLINE ptx::SharedAddress record(Stage stage, int channel, int index) {
    return stage.weights() + (channel / kSlabChannels * kSlabBytes) + (index * kRecordBytes);
  }

  /// Which of a record's 128 threads this one is, for the 16 channels from `channel`.
  static PW_INLINE int record_thread(int channel) {
    return (2 * (channel % kSlabChannels)) + lane_index();
  }

  /// What lies past the last slab or record becomes zeros.
  static PW_INLINE void load(const Problem& problem, const Work& work, int step, Stage stage) {
    const int records = ceil_div(problem.depth, kRecordDepth);
    const int bytes = lesser(records - (step * kRecords), int{kRecords}) * kRecordBytes;
    const int own = 16 * ptx::thread_index();
    PW_UNROLL
    for (int channel = 0; channel < kTileChannels; channel += kSlabChannels) {
      const i64 slab = (work.first_channel + channel) / kSlabChannels;
      const u8* source = problem.weights + (work.tokens.expert * problem.expert_stride) +
                         (((slab * records) + (i64{step} * kRecords)) * kRecordBytes) + own;
      const bool exists = work.first_channel + channel < problem.channels;
      PW_UNROLL
      for (int later = 0; later < kSlabBytes; later += 16 * kThreads) {
        if (later + (16 * kThreads) > kSlabBytes && own + later >= kSlabBytes) break;
        ptx::copy_async(record(stage, channel, 0) + own + later, source + later,
                        exists && own + later < bytes);
      }
    }
  }
};

}  // namespace pagewarp::gemm
