// Puts the columns of 16-bit activations in the order of weights with act-order.
#pragma once

#include "device/types.h"

namespace pagewarp::packed {

constexpr int kGatherThreads = 256;
/// A block takes this many tokens, and two columns for each thread.
constexpr int kGatherTokens = 8;

/// out[t, i] = activations[t, order[i]], or 0 if that is no column.
struct Gather {
  const u16* activations;
  i64 token_stride;
  const int* order;
  u16* out;  ///< Contiguous.
  int tokens;
  int depth;
  int sorted_depth;

  [[nodiscard]] constexpr int column_blocks() const {
    return ceil_div(sorted_depth, 2 * kGatherThreads);
  }
  [[nodiscard]] constexpr bool has(int column) const { return column >= 0 && column < depth; }
};

}  // namespace pagewarp::packed
