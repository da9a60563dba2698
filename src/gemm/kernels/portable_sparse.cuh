// What the 2:4 sparse formats share in the portable kernel.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/packed_layout.h"
#include "gemm/kernels/portable.cuh"
#include "gemm/kernels/portable_records.cuh"
#include "gemm/kernels/portable_stage.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

/// `Record` is a thread's share of one, like SparseInt4Record.
template <class Record>
struct SparseWeights : RecordWeights {
  using Sum = float;
  static_assert(kRecords == 1 && kSlabChannels % (16 * kSlabs) == 0);

  static PW_INLINE void multiply(const Problem& problem, const Work& work, int /*step*/,
                                 Stage stage, Sums<float>& sums) {
    // Past the last slab there are zeros, which are not valid positions.
    if (work.first_channel + first_channel_of_warp() >= problem.channels) return;
    Record records[kSlabs];
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int channel = first_channel_of_warp() + (16 * slab);
      records[slab].load(record(stage, channel, 0), record_thread(channel));
    }
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      multiply_quarter<0>(stage, records, half, sums);
      multiply_quarter<1>(stage, records, half, sums);
    }
  }

 private:
  static constexpr bool kIsFp8 = kConfig.form.type == Operand::kE4M3;
  static constexpr Element kType = kIsFp8 ? Element::kF16 : element_of(kConfig.form.type);

  /// The B operands of eight tokens, and of the next eight.
  static PW_INLINE void load_tokens(Stage stage, int token, int quarter, u32 (&b)[2][4]) {
    PW_UNROLL
    for (int i = 0; i < 2; ++i) {
      if constexpr (kIsFp8) {
        const ptx::SharedAddress own = stage.tokens().chunk(quad_index(), 0) + (2 * lane_in_quad());
        PW_UNROLL
        for (int r = 0; r < 4; ++r) {
          b[i][r] = widen_pair<Element::kE4M3, Element::kF16, 0>(ptx::load_shared<u16>(
              TokenRows::moved(own, token + (8 * i), (2 * quarter) + (r / 2)) + (8 * (r % 2))));
        }
      } else {
        u32 words[4];
        stage.load_tokens(words, token, (2 * quarter) + i);
        PW_UNROLL
        for (int r = 0; r < 4; ++r) b[r / 2][(2 * i) + (r % 2)] = words[r];
      }
    }
  }

  template <int kSelector>
  static PW_INLINE void multiply_quarter(Stage stage, const Record (&records)[kSlabs], int half,
                                         Sums<float>& sums) {
    const int quarter = (2 * half) + kSelector;
    u32 a[kSlabs][4];
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) records[slab].unpack(quarter, a[slab]);
    PW_UNROLL
    for (int token = 0; token < kTileTokens; token += 16) {
      u32 b[2][4];
      load_tokens(stage, token, quarter, b);
      PW_UNROLL
      for (int i = 0; i < 2 * kSlabs; ++i) {
        ptx::mma_sparse<kType, kSelector>(&sums[i / 2][(token / 2) + (4 * (i % 2))], a[i / 2],
                                          b[i % 2], records[i / 2].positions(half));
      }
    }
  }
};

}  // namespace pagewarp::gemm
