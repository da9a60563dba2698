// Picks among a format's Hopper tiles, and the ways to split a product, by their estimated times.
#pragma once

#include <span>

#include "gemm/estimate.h"
#include "gemm/formats.h"

namespace pagewarp::gemm {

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

/// `tiles` go from the widest to the narrowest, so that most need no estimate for a large product.
Proposal fastest(const Form& form, const Sizes& sizes, const DeviceLimits& limits,
                 std::span<const Timed> tiles);

}  // namespace pagewarp::gemm
