// The Hopper shapes of kPlain and kBlockScaled.
#include <array>
#include <initializer_list>

#include "gemm/choose_fastest.h"
#include "gemm/plain.h"

namespace pagewarp::gemm {
namespace {

constexpr std::array kPlainTiles{
    Timed{in_clusters(with_token_rows(tile_of(2, 2, 128, 1))), 668},
    Timed{with_token_rows(tile_of(2, 2, 128, 1)), 659},
    Timed{with_token_rows(tile_of(3, 1, 128, 1)), 520},
    Timed{with_token_rows(tile_of(2, 1, 160, 1)), 504},
    Timed{with_token_rows(tile_of(2, 1, 128, 1)), 418},
    Timed{tile_of(2, 1, 144, 1), 472},
    Timed{with_token_rows(tile_of(2, 1, 96, 1)), 356},
    Timed{with_token_rows(tile_of(2, 1, 64, 1)), 206},
    Timed{two_an_sm(tile_of(1, 1, 64, 1)), 260, 424},
    Timed{two_an_sm(tile_of(1, 1, 32, 2)), 412, 767},
    Timed{two_an_sm(tile_of(1, 1, 16, 2)), 583, 946},
};

/// A warpgroup's channels must lie in one block of scales.
constexpr std::array kBlockScaledTiles{
    Timed{in_clusters(with_token_rows(tile_of(3, 1, 128, 1))), 480},
    Timed{in_clusters(with_token_rows(tile_of(2, 2, 128, 1))), 791},
    Timed{with_token_rows(tile_of(3, 1, 128, 1)), 548},
    Timed{with_token_rows(tile_of(2, 1, 128, 1)), 511},
    Timed{with_token_rows(tile_of(2, 1, 64, 1)), 393},
    Timed{two_an_sm(tile_of(1, 1, 64, 1)), 301, 496},
    Timed{two_an_sm(tile_of(1, 1, 32, 2)), 443, 824},
    Timed{two_an_sm(tile_of(1, 1, 16, 2)), 551, 896},
};

/// The first of `widths` that holds the tokens, or else the last.
int width_for(int tokens, std::initializer_list<int> widths) {
  for (const int width : widths) {
    if (tokens <= width) return width;
  }
  return *(widths.end() - 1);
}

/// Only a tile of two slabs can apply the gate, which block scales rule out anyway.
Shape grouped_shape(const Form& form, const Sizes& sizes) {
  const int columns = width_for(sizes.busy_expert_tokens(), {16, 32, 64, 96, 128, 160});
  if (form.weights == Weights::kPlain) {
    return columns <= 32 ? tile_of(1, 2, columns, 2) : tile_of(2, 2, columns, 1);
  }
  if (columns <= 32) return two_an_sm(tile_of(1, 1, columns, 2));
  return columns == 64 ? tile_of(2, 2, columns, 1) : with_token_rows(tile_of(2, 1, 128, 1));
}

}  // namespace

Proposal propose_plain_hopper(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  if (form.grouped) return {grouped_shape(form, sizes)};
  return form.weights == Weights::kPlain ? fastest(form, sizes, limits, kPlainTiles)
                                         : fastest(form, sizes, limits, kBlockScaledTiles);
}

}  // namespace pagewarp::gemm
