// An estimate of a Hopper product's time, which picks among tiles and numbers of splits.
#pragma once

#include <span>

#include "gemm/formats.h"

namespace pagewarp::gemm {

/// A shape, and the nanoseconds that one of its steps takes on an H100's SM if no load waits.
struct Timed {
  Shape shape;
  double step_ns;
  int least_tokens = 0;
};

/// With the weights as rows.
constexpr Shape tile_of(int warpgroups, int slabs, int columns, int panels) {
  return {.warpgroups = warpgroups,
          .slabs = slabs,
          .columns = columns,
          .token_rows = false,
          .panels = panels,
          .cluster = 1,
          .blocks_per_sm = 1};
}

constexpr Shape with_token_rows(Shape shape) {
  shape.token_rows = true;
  return shape;
}

constexpr Shape in_clusters(Shape shape) {
  shape.cluster = 2;
  return shape;
}

/// Two small blocks cover each other's starts and ends.
constexpr Shape two_an_sm(Shape shape) {
  shape.blocks_per_sm = 2;
  return shape;
}

/// Of the tiles that suit so many tokens, the one with the least estimated time, and its splits. Up
/// to 64 tokens, those are the narrowest that hold them all. Past that, they are all the wider
/// ones.
Proposal fastest(const Form& form, const Sizes& sizes, const DeviceLimits& limits,
                 std::span<const Timed> tiles);

}  // namespace pagewarp::gemm
