// The Hopper shapes of kPlain and kBlockScaled.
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
  const i64 tiles = i64{ceil_div(sizes.tokens, shape.tile_tokens())} *
                    ceil_div(sizes.channels, shape.tile_channels());
  return 5 * tiles >= i64{4} * limits.sms;
}

Shape grouped_shape(const Form& form, const Sizes& sizes) {
  const int columns = width_for(sizes.busy_expert_tokens(), {16, 32, 64, 96, 128, 160});
  return form.weights == Weights::kBlockScaled && columns > 64 ? shape_of(true, 1, 128)
                                                               : shape_of(false, 2, columns);
}

}  // namespace

Proposal propose_plain_hopper(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  if (form.grouped) return {grouped_shape(form, sizes)};
  const bool token_rows = sizes.tokens > (form.weights == Weights::kBlockScaled ? 64 : 128);
  Shape shape = shape_of(token_rows, 2, width_for(sizes.tokens, {16, 32, 64, 128}));
  if (!fills_gpu(shape, sizes, limits)) shape.slabs = 1;
  if (token_rows && sizes.tokens > shape.tile_tokens()) shape.cluster = 2;
  return {shape, splits_to_fill(form, shape, sizes, limits)};
}

}  // namespace pagewarp::gemm
