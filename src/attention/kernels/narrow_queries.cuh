// A narrow task's queries, as the A operands of one warp.
#pragma once

#include "attention/kernels/gather.cuh"
#include "attention/kernels/narrow_products.cuh"
#include "attention/kernels/narrow_stream.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/warp_products.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// The whole warp calls each member.
class WarpQueries {
 public:
  explicit PW_INLINE WarpQueries(int warp)
      : tile_{memory_of_warp(warp) + (kInRegisters ? 0 : KeyStream::kBytes)} {}

  /// Call it before the warp's ring is filled. Copies join the ring's first group.
  PW_INLINE void start_loading(const Problem& problem, const Task& task, int head) {
    if constexpr (!kStraight) {
      copy_queries<kNarrowRows>(problem, task, head, tile_, 0);
      if constexpr (kInRegisters) take_from_tile();
    } else {
      PW_UNROLL
      for (int i = 0; i < 2 * kPairs; ++i) pairs_[i / kPairs][i % kPairs] = 0;
      PW_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int row = quad_index() + (8 * half);
        if (row < task.rows) load_row(task.query(problem, head, row), pairs_[half]);
      }
    }
  }

  PW_INLINE void finish_loading(const Task& task) {
    if constexpr (kStraight && !kWidensInRegisters) {
      trade_pairs(pairs_[0]);
      if (task.rows > 8) trade_pairs(pairs_[1]);
    }
  }

  PW_INLINE void get(u32 (&operand)[4], int step) const {
    if constexpr (kInRegisters) {
      PW_UNROLL
      for (int i = 0; i < 4; ++i) operand[i] = pairs_[i % 2][(2 * step) + (i / 2)];
    } else {
      read_tile(operand, step);
    }
  }

 private:
  static constexpr bool kInRegisters = kConfig.query_in_registers;
  /// Otherwise they go through the tile.
  static constexpr bool kStraight = kInRegisters && !Queries::kConverted;
  static constexpr int kPairs = round_up(2 * kDimSteps, 4);
  /// Each load costs a turn of the L1 cache for each row, so a lane loads many pairs at once.
  static constexpr int kPairsAtOnce = kWidensInRegisters ? 2 : 4;

  static PW_INLINE void load_row(const u8* row, u32 (&pairs)[kPairs]) {
    using Run = Vector<u32, kPairsAtOnce>;
    PW_UNROLL
    for (int i = 0; i < kPairs; i += kPairsAtOnce) {
      if ((4 * i) + (kPairsAtOnce * lane_in_quad()) >= kHeadDim / 2) break;
      const Run run =
          ptx::load_global(reinterpret_cast<const Run*>(row + (16 * i)) + lane_in_quad());
      PW_UNROLL
      for (int j = 0; j < kPairsAtOnce; ++j) pairs[i + j] = run.at[j];
    }
  }

  static PW_INLINE void trade_pairs(u32 (&pairs)[kPairs]) {
    PW_UNROLL
    for (int i = 0; i < kPairs; i += 4) {
      Vector<u32, 4> four{{pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]}};
      quad_transpose(four);
      PW_UNROLL
      for (int j = 0; j < 4; ++j) pairs[i + j] = four.at[j];
    }
  }

  PW_INLINE void read_tile(u32 (&operand)[4], int step) const {
    if constexpr (kWidensInRegisters) {
      const ptx::SharedAddress first =
          tile_.chunk(quad_index(), lane_in_quad() >> 1) + (8 * (lane_in_quad() & 1));
      PW_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto two =
            ptx::load_shared<Vector<u32, 2>>(QueryTile::moved(first, 8 * half, 2 * step));
        operand[half] = two.at[0];
        operand[2 + half] = two.at[1];
      }
    } else {
      ptx::load_matrices(operand, QueryTile::moved(operand_address(tile_, 0), 0, 2 * step));
    }
  }

  PW_INLINE void take_from_tile() {
    ptx::sync_warp();
    PW_UNROLL
    for (int step = 0; step < kDimSteps; ++step) {
      u32 operand[4];
      read_tile(operand, step);
      PW_UNROLL
      for (int i = 0; i < 4; ++i) pairs_[i % 2][(2 * step) + (i / 2)] = operand[i];
    }
    ptx::sync_warp();
  }

  QueryTile tile_;
  u32 pairs_[2][kPairs];  ///< Of channels, of this lane's two rows.
};

}  // namespace pagewarp::attn
