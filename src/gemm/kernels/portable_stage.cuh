// A stage of the portable kernel, and where each warp's share of a tile lies.
//
// Weights are the A operand of mma.sync, and tokens the B operand. A warp has kSlabs slabs of 16
// adjacent channels, and all the tile's tokens.
#pragma once

#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "device/tile.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/problem.h"

namespace pagewarp::gemm {

static_assert(!kConfig.shape.token_rows && kConfig.shape.cluster == 1 && kConfig.shape.stages > 1);

constexpr int kThreads = 128 * kConfig.shape.warpgroups;
constexpr int kSlabs = kConfig.shape.slabs;
constexpr int kPanels = kConfig.shape.panels;
constexpr int kTileTokens = kConfig.shape.tile_tokens();
constexpr int kTileChannels = kConfig.shape.tile_channels();

/// [slab][i] is channel `16 * slab + quad_index() + 8 * (i / 2 % 2)` of the warp's, and token
/// `8 * (i / 4) + 2 * lane_in_quad() + i % 2`. Each four are the D operand of one mma.sync.
template <class Sum>
using Sums = Sum[kSlabs][kTileTokens / 2];

using TokenRows = Tile<kTileTokens, kPanels * 128>;

/// Counted within the tile.
PW_INLINE int first_channel_of_warp() { return (ptx::thread_index() >> 5) * 16 * kSlabs; }

/// One step of a tile: the activations, then the weights in whatever form their format has.
struct Stage {
  ptx::SharedAddress base;

  static PW_INLINE Stage at(int index) {
    constexpr int kBytes = kConfig.shape.stage_bytes();
    return {ptx::shared_base() + (index * kBytes)};
  }

  [[nodiscard]] PW_INLINE TokenRows tokens() const { return {base}; }
  [[nodiscard]] PW_INLINE ptx::SharedAddress weights() const { return base + TokenRows::kBytes; }

  /// Bytes `32 * slice` onwards of 16 tokens: the B operands of the first eight, then of the rest.
  PW_INLINE void load_tokens(u32 (&b)[4], int first_token, int slice) const {
    const int lane = lane_index();
    const ptx::SharedAddress own = tokens().chunk((lane & 7) + (8 * (lane >> 4)), (lane >> 3) & 1);
    ptx::load_matrices(b, TokenRows::moved(own, first_token, 2 * slice));
  }
};

/// Rows of global memory that run along the depth.
struct RowSource {
  const u8* first;
  i64 stride;
  int rows;

  /// The whole block starts copying one step. What lies past the rows or the depth becomes zeros.
  template <int kRows>
  PW_INLINE void copy(const Problem& problem, int step, Tile<kRows, kPanels * 128> tile) const {
    constexpr int kRowsAtOnce = kThreads / 8;
    const int row_bytes = problem.depth * operand_bytes(kConfig.form.type);
    const int own_row = ptx::thread_index() >> 3;
    const int chunk = ptx::thread_index() & 7;
    PW_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const int byte = (((step * kPanels) + panel) * 128) + (16 * chunk);
      PW_UNROLL
      for (int later = 0; later < kRows; later += kRowsAtOnce) {
        const int row = own_row + later;
        if (kRows % kRowsAtOnce != 0 && row >= kRows) break;
        ptx::copy_async(tile.chunk(own_row, (8 * panel) + chunk) + (128 * later),
                        first + (row * stride) + byte, row < rows && byte < row_bytes);
      }
    }
  }
};

}  // namespace pagewarp::gemm
