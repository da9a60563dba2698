// The portable kernel for 2:4 sparse FP8 weights. They are widened to fp16, which every GPU has.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "gemm/kernels/packed_layout.h"
#include "gemm/kernels/portable.cuh"
#include "gemm/kernels/portable_sparse.cuh"
#include "gemm/kernels/sparse_layout.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

class SparseFp8Record {
 public:
  /// A stored word has the positions of one row. A 16-bit product wants half of each of two rows'.
  PW_INLINE void load(ptx::SharedAddress record, int thread) {
    constexpr int kPositions = RecordLayout::of(kConfig.form).positions();
    const int row = ((thread >> 5) * 16) + ((thread >> 2) & 7);
    survivors_ = record + fp8_survivor_byte(row, 2 * (thread & 3));
    const auto words = ptx::load_shared<Vector<u32, 4>>(record + kPositions + (8 * (thread & ~1)));
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      positions_[half] = ptx::permute_bytes(words.at[half], words.at[2 + half],
                                            (thread & 1) == 0 ? 0x5410 : 0x7632);
    }
  }

  PW_INLINE void unpack(int quarter, u32 (&operand)[4]) const {
    PW_UNROLL
    for (int r = 0; r < 4; ++r) {
      operand[r] = widen_pair<Element::kE4M3, Element::kF16, 0>(ptx::load_shared<u16>(
          survivors_ + fp8_survivor_byte(8 * (r % 2), (16 * quarter) + (8 * (r / 2)))));
    }
  }

  [[nodiscard]] PW_INLINE u32 positions(int half) const { return positions_[half]; }

 private:
  ptx::SharedAddress survivors_;
  u32 positions_[2];
};

PW_KERNEL(gemm_portable, kThreads, kConfig.shape.blocks_per_sm, RunArgs) {
  run_portable<SparseWeights<SparseFp8Record>>(args);
}

}  // namespace pagewarp::gemm
