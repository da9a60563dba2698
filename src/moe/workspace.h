// What lies where in the workspace, during one pass over a run of tokens.
#pragma once

#include <cstddef>

#include "device/types.h"

namespace pagewarp::moe {

struct Sizes {
  int picks;
  int width;
  int inner_width;
};

/// Offsets in bytes. FP8 rows and their scales share the room of 16-bit rows.
struct Layout {
  std::size_t rows;  ///< The tokens, and later the experts' outputs.
  std::size_t gate_up;
  std::size_t activated;
  std::size_t tiles[2];
  std::size_t pair_rows;
  std::size_t tile_counts;
  std::size_t bytes;

  static Layout of(const Sizes& sizes, int tokens);
};

/// The most of these tokens that one pass can take, whatever the workspace.
int most_pass_tokens(const Sizes& sizes, int tokens);

/// The tokens of each pass, when there are as few as the workspace allows, and they are even.
/// `tokens` is at least 1, and the workspace holds one.
int pass_tokens(const Sizes& sizes, int tokens, std::size_t workspace_bytes);

}  // namespace pagewarp::moe
