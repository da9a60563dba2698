// From sparse 4-bit records in shared memory to the A operands of wgmma and mma.sync.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "gemm/kernels/packed_layout.h"
#include "gemm/kernels/packed_operands.cuh"

namespace pagewarp::gemm {

/// A thread's share of one record. A quarter is 32 of its depth, and has the positions of half
/// `quarter / 2` under selector `quarter % 2`.
class SparseInt4Record {
 public:
  /// `thread` counts the 128 that multiply the slab.
  PW_INLINE void load(ptx::SharedAddress record, int thread) {
    constexpr int kPositions = RecordLayout::of(kConfig.form).positions();
    survivors_.load(record, 0, thread);
    positions_ = ptx::load_shared<Vector<u32, 2>>(record + kPositions + (8 * thread));
  }

  PW_INLINE void unpack(int quarter, u32 (&operand)[4]) const {
    survivors_.unpack(quarter, operand);
  }
  [[nodiscard]] PW_INLINE u32 positions(int half) const { return positions_.at[half]; }

 private:
  PackedHalf survivors_;
  Vector<u32, 2> positions_;
};

}  // namespace pagewarp::gemm
