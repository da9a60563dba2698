// From a value warp's sums to its rows of the output, or of a partial result.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "device/tile.cuh"
#include "device/types.h"
#include "mla/kernels/hopper_memory.cuh"
#include "mla/kernels/problem.h"
#include "mla/kernels/task.cuh"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

constexpr int kOwnColumns = kLatentDim / 2;
using Sums = float[kOwnColumns / 2];

constexpr int kWarpRows = 16;
using WarpTile = Tile<kWarpRows, kOwnColumns * 2>;
static_assert(kValueWarps * WarpTile::kBytes <= StageTile::kBytes);

PW_INLINE void round_into(WarpTile tile, int lane, const Sums& sums) {
  const auto factors = ptx::load_shared<RowFactors>(Stage::final_factors());
  const ptx::SharedAddress to = tile.chunk(lane & 15, lane >> 4);
  PW_UNROLL
  for (int span = 0; span < kOwnColumns / 16; ++span) {
    u32 pairs[4];
    PW_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int i = (8 * span) + (2 * j);
      pairs[j] =
          ptx::pack<kConfig.type>(sums[i] * factors.at[j % 2], sums[i + 1] * factors.at[j % 2]);
    }
    ptx::store_matrices(WarpTile::moved(to, 0, 2 * span), pairs);
  }
}

/// The rows pass through a `free` stage, so that eight lanes store a whole line.
PW_INLINE void write_rows(const RunArgs& args, const Task& task, Stage free, int thread,
                          const Sums& sums) {
  const int lane = thread & 31;
  const int first_row = (thread & 96) >> 1;
  if (!ptx::any_lane(first_row < task.rows)) return;
  const WarpTile tile{free.tile().base + ((thread >> 5) * WarpTile::kBytes)};
  round_into(tile, lane, sums);
  ptx::fence_async_proxy();  // TMA may be the next to write here.
  ptx::sync_warp();

  const u64 own_row = reinterpret_cast<u64>(task.result_of(args, first_row + (lane & 15)) +
                                            ((thread >> 7) * kOwnColumns * 2));
  const ptx::SharedAddress from = tile.chunk(lane >> 3, lane & 7);
  PW_UNROLL
  for (int rows = 0; rows < kWarpRows; rows += 4) {
    using Chunk = Vector<u32, 4>;
    const int row = rows + (lane >> 3);
    Chunk* to = reinterpret_cast<Chunk*>(ptx::shuffle(own_row, row)) + (lane & 7);
    Chunk chunks[WarpTile::kPanels];
    PW_UNROLL
    for (int i = 0; i < WarpTile::kPanels; ++i) {
      chunks[i] = ptx::load_shared<Chunk>(WarpTile::moved(from, rows, 8 * i));
    }
    PW_UNROLL
    for (int i = 0; i < WarpTile::kPanels; ++i) {
      if (first_row + row < task.rows) ptx::store_global(to + (8 * i), chunks[i]);
    }
  }
}

}  // namespace pagewarp::mla
