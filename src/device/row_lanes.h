// How kernels that stream short rows share them out. Host and device use the same definition.
#pragma once

#include "device/types.h"

namespace pagewarp {

/// A row is a run of spans, and belongs to adjacent lanes, of one warp unless they are `packed`.
/// Lane i of the row takes spans i, i + lanes, and so on.
struct RowLanes {
  static constexpr int kThreads = 256;

  int lanes;  ///< A power of two, unless they are `packed`.
  int steps;  ///< The most spans that a lane takes.

  static constexpr RowLanes of(int spans) {
    int lanes = 1;
    while (lanes < lesser(spans, 32)) lanes *= 2;
    return {lanes, ceil_div(spans, lanes)};
  }

  /// For lanes that never meet. None is wasted on padding, and a row may straddle warps.
  static constexpr RowLanes packed(int spans) { return {greater(spans, 1), 1}; }

  [[nodiscard]] constexpr int blocks_for(int rows) const {
    return ceil_div(rows, kThreads / lanes);
  }

  [[nodiscard]] constexpr int row_of(int block, int thread) const {
    return (block * (kThreads / lanes)) + (thread / lanes);
  }

  [[nodiscard]] constexpr int lane_of(int thread) const {
    return static_cast<int>(static_cast<u32>(thread) % lanes);
  }

  /// Packed rows may leave the last threads of a block over.
  [[nodiscard]] constexpr bool seats(int thread) const {
    return kThreads % lanes == 0 || thread < kThreads / lanes * lanes;
  }
};

}  // namespace pagewarp
