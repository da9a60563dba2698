#include "moe/workspace.h"

#include <utility>

#include "gemm/kernels/problem.h"
#include "moe/kernels/problem.h"

namespace pagewarp::moe {

Layout Layout::of(const Sizes& sizes, int tokens) {
  constexpr std::size_t kLine = 128;
  const std::size_t pairs = static_cast<std::size_t>(tokens) * sizes.picks;
  std::size_t end = 0;
  const auto take = [&](std::size_t bytes) {
    return std::exchange(end, end + round_up(bytes, kLine));
  };
  return {.rows = take(pairs * 2 * sizes.width),
          .gate_up = take(pairs * 4 * sizes.inner_width),
          .activated = take(pairs * 2 * sizes.inner_width),
          .tiles = {take(pairs * sizeof(gemm::TokenTile)), take(pairs * sizeof(gemm::TokenTile))},
          .pair_rows = take(pairs * sizeof(int)),
          .tile_counts = take(2 * sizeof(int)),
          .bytes = end};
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
