// The Hopper shapes of kPlain and kBlockScaled.
#include <algorithm>
#include <initializer_list>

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

bool fills_gpu(const Shape& shape, const Sizes& sizes, const DeviceLimits& limits) {
  return 5 * sizes.tiles(shape) >= i64{4} * limits.sms * shape.blocks_per_sm;
}

/// Memory is the limit. Two small blocks an SM cover each other's starts and ends.
Shape few_token_shape(const Sizes& sizes, const DeviceLimits& limits) {
  Shape shape = shape_of(false, 1, width_for(sizes.tokens, {16, 32}));
  shape.panels = 2;
  shape.blocks_per_sm = 2;
  if (!fills_gpu(shape, sizes, limits)) shape.warpgroups = 1;
  return shape;
}

/// For one tile of tokens: the width that leaves the least to the SM with the most.
Shape level_shape(const Sizes& sizes, const DeviceLimits& limits) {
  const auto most_channels = [&](int columns) {
    return ceil_div(ceil_div(sizes.channels, columns), limits.sms) * columns;
  };
  return shape_of(true, 1, std::ranges::min({224, 192, 160, 128}, {}, most_channels));
}

Shape dense_shape(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  if (sizes.tokens <= 32) return few_token_shape(sizes, limits);
  if (sizes.tokens > 64 && sizes.tokens <= 128 && form.weights == Weights::kPlain) {
    const Shape level = level_shape(sizes, limits);
    return fills_gpu(level, sizes, limits) ? level : shape_of(false, 1, 128);
  }
  const bool token_rows = sizes.tokens > 64;
  Shape shape =
      shape_of(token_rows, sizes.tokens > 128 || !token_rows ? 2 : 1, token_rows ? 128 : 64);
  if (!fills_gpu(shape, sizes, limits)) shape.slabs = 1;
  if (sizes.tokens > shape.tile_tokens()) shape.cluster = 2;
  return shape;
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
  const Shape shape = dense_shape(form, sizes, limits);
  return {shape, splits_to_fill(form, shape, sizes, limits)};
}

}  // namespace pagewarp::gemm
