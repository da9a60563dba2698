// How kernels that stream short rows share them out. Host and device use the same definition.
#pragma once

#include "device/types.h"

namespace pagewarp {

/// A row is a run of spans, and belongs to adjacent lanes of one warp. Lane i of the row takes
/// spans i, i + lanes, and so on.
struct RowLanes {
  static constexpr int kThreads = 256;

  int lanes;  ///< A power of two.
  int steps;  ///< The most spans that a lane takes.

  static constexpr RowLanes of(int spans) {
    int lanes = 1;
    while (lanes < lesser(spans, 32)) lanes *= 2;
    return {lanes, ceil_div(spans, lanes)};
  }

  [[nodiscard]] constexpr int blocks_for(int rows) const {
    return ceil_div(rows, kThreads / lanes);
  }

  [[nodiscard]] constexpr int row_of(int block, int thread) const {
    return (block * (kThreads / lanes)) + (thread / lanes);
  }

  [[nodiscard]] constexpr int lane_of(int thread) const { return thread & (lanes - 1); }
};

}  // namespace pagewarp
