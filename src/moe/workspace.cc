#include "moe/workspace.h"

#include "core/arena.h"
#include "gemm/kernels/problem.h"
#include "moe/kernels/problem.h"

namespace pagewarp::moe {

Layout Layout::of(const Sizes& sizes, int tokens) {
  const std::size_t pairs = static_cast<std::size_t>(tokens) * sizes.picks;
  Arena arena;
  return {.rows = arena.take_bytes(pairs * 2 * sizes.width),
          .gate_up = arena.take_bytes(pairs * 4 * sizes.inner_width),
          .activated = arena.take_bytes(pairs * 2 * sizes.inner_width),
          .tiles = {arena.take_bytes(pairs * sizeof(gemm::TokenTile)),
                    arena.take_bytes(pairs * sizeof(gemm::TokenTile))},
          .pair_rows = arena.take_bytes(pairs * sizeof(int)),
          .tile_counts = arena.take_bytes(2 * sizeof(int)),
          .bytes = arena.used()};
}

int most_pass_tokens(const Sizes& sizes, int tokens) {
  return lesser(tokens, kMaxPairs / sizes.picks);
}

int pass_tokens(const Sizes& sizes, int tokens, std::size_t workspace_bytes) {
  int fitting = 1;
  for (int too_many = most_pass_tokens(sizes, tokens) + 1; too_many - fitting > 1;) {
    const int middle = (fitting + too_many) / 2;
    (Layout::of(sizes, middle).bytes <= workspace_bytes ? fitting : too_many) = middle;
  }
  return ceil_div(tokens, ceil_div(tokens, fitting));
}

}  // namespace pagewarp::moe
