// The Hopper shapes of kPlain and kBlockScaled.
#include <algorithm>
#include <array>
#include <initializer_list>

#include "gemm/choose_fastest.h"
#include "gemm/plain.h"

namespace pagewarp::gemm {
namespace {

/// The first of `widths` that holds the tokens, or else the last.
int width_for(int tokens, std::initializer_list<int> widths) {
  for (const int width : widths) {
    if (tokens <= width) return width;
  }
  return *(widths.end() - 1);
}

Shape shape_of(bool token_rows, int slabs, int columns) {
  return {.warpgroups = 2,
          .slabs = slabs,
          .columns = columns,
          .token_rows = token_rows,
          .panels = 1,
          .cluster = 1,
          .blocks_per_sm = 1};
}

Timed tile_of(const Form& form, const Shape& shape) {
  return timed(form, shape, shape.panels * (80 + (0.021 * shape.rows() * shape.columns)));
}

bool fills_gpu(const Shape& shape, const Sizes& sizes, const DeviceLimits& limits) {
  return 5 * sizes.tiles(shape) >= i64{4} * limits.sms * shape.blocks_per_sm;
}

/// Memory is the limit. Up to 32 tokens, two small blocks an SM cover each other's starts and ends.
Proposal for_few_tokens(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  Shape narrow = shape_of(false, 1, width_for(sizes.tokens, {16, 32, 64}));
  Shape wide = shape_of(false, 2, narrow.columns);
  if (narrow.columns <= 32) {
    narrow.panels = 2;
    narrow.blocks_per_sm = 2;
    wide = narrow;
    narrow.warpgroups = 1;
  }
  const Timed small = tile_of(form, narrow);
  const Timed large = tile_of(form, wide);
  return fills_gpu(wide, sizes, limits) ? faster_for_one_tile(form, sizes, limits, large, small)
                                        : faster_for_one_tile(form, sizes, limits, small, large);
}

/// For up to 128 tokens: the width that leaves the least to the SM with the most.
Shape level_shape(const Form& form, Sizes sizes, const DeviceLimits& limits) {
  if (form.weights == Weights::kBlockScaled) return shape_of(true, 1, 128);
  const auto most_channels = [&](int columns) {
    return ceil_div(ceil_div(sizes.channels, columns), limits.sms) * columns;
  };
  const Shape level = shape_of(true, 1, std::ranges::min({224, 192, 160, 128}, {}, most_channels));
  sizes.tokens = level.tile_tokens();
  return fills_gpu(level, sizes, limits) ? level : shape_of(false, 1, 128);
}

/// A tile of 128 channels. Where there are several of them across the tokens, clusters share those.
Shape square_shape(int slabs, const Sizes& sizes) {
  Shape shape = shape_of(true, slabs, 128);
  if (sizes.tokens > shape.tile_tokens()) shape.cluster = 2;
  return shape;
}

/// With the three shapes for few tokens, these make at most nine kernels for a matrix.
Proposal for_many_tokens(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  const Timed level = tile_of(form, level_shape(form, sizes, limits));
  if (sizes.tokens <= 128) return fastest(form, sizes, limits, level);
  const Timed large = tile_of(form, square_shape(2, sizes));
  const Timed small = tile_of(form, square_shape(1, sizes));
  const bool is_large = fills_gpu(large.shape, sizes, limits);
  const std::array rivals{is_large ? small : large, level, tile_of(form, shape_of(true, 1, 160)),
                          tile_of(form, shape_of(true, 1, 192))};
  // The last two would straddle blocks of scales.
  const std::size_t count = rivals.size() - (form.weights == Weights::kBlockScaled ? 2 : 0);
  return fastest(form, sizes, limits, is_large ? large : small, {rivals.data(), count});
}

Shape grouped_shape(const Form& form, const Sizes& sizes) {
  const int columns = width_for(sizes.busy_expert_tokens(), {16, 32, 64, 96, 128, 160});
  if (columns <= 32) {
    Shape shape = shape_of(false, 1, columns);
    shape.panels = 2;
    shape.warpgroups = columns / 16;
    return shape;
  }
  return form.weights == Weights::kBlockScaled && columns > 64 ? shape_of(true, 1, 128)
                                                               : shape_of(false, 2, columns);
}

}  // namespace

Proposal propose_plain_hopper(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  if (form.grouped) return {grouped_shape(form, sizes)};
  return sizes.tokens <= 64 ? for_few_tokens(form, sizes, limits)
                            : for_many_tokens(form, sizes, limits);
}

}  // namespace pagewarp::gemm
