// The shapes of kInt4 and kInt8.
#include <array>
#include <bit>

#include "gemm/choose_fastest.h"
#include "gemm/kernels/packed_layout.h"
#include "gemm/packed.h"

namespace pagewarp::gemm {
namespace {

int columns_for(const Form& form, const Sizes& sizes, int widest) {
  const int tokens = form.grouped ? sizes.busy_expert_tokens() : sizes.tokens;
  return static_cast<int>(std::bit_ceil(static_cast<u32>(clamp(tokens, 16, widest))));
}

constexpr Shape hopper_shape(int warpgroups, int slabs, int columns, int cluster = 1) {
  return {.warpgroups = warpgroups,
          .slabs = slabs,
          .columns = columns,
          .token_rows = false,
          .panels = 2,
          .cluster = cluster,
          .blocks_per_sm = 1};
}

constexpr std::array kWideShapes{
    Timed{hopper_shape(2, 2, 128), 1310}, Timed{hopper_shape(2, 1, 128), 700},
    Timed{hopper_shape(2, 2, 96), 1130}, Timed{hopper_shape(2, 1, 192), 1020}};
constexpr std::array kClusterShapes{Timed{hopper_shape(2, 2, 128, 2), 1340},
                                    Timed{hopper_shape(2, 1, 208, 2), 1090}};
constexpr int kClusterTokens = 1024;  ///< Past this, sharing the tokens' loads pays.

/// For up to 64 tokens. Its time is on the line through those of the wide shapes.
Timed narrow_tile(const Form& form, int columns) {
  Shape shape = hopper_shape(4, 1, columns);
  if (columns <= 32 && !form.grouped) {
    shape.warpgroups = 2;
    shape.blocks_per_sm = 2;
    // More loads in flight only queue.
    if (form.weights == Weights::kInt4 && columns == 16) shape.stages = 5;
  }
  return {shape, shape.rows() * (1 + (0.035 * columns))};
}

const Timed& wide_tile(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  const Timed& best = fastest_tile(form, sizes, limits, kWideShapes);
  if (&best != kWideShapes.data() || sizes.tokens <= kClusterTokens) return best;
  // Three of the tall tile's stages fit only with 4-bit weights.
  return form.weights == Weights::kInt4 ? fastest_tile(form, sizes, limits, kClusterShapes)
                                        : kClusterShapes.front();
}

}  // namespace

Proposal propose_packed_hopper(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  const int columns = columns_for(form, sizes, 128);
  if (columns < 128) return fastest(form, sizes, limits, narrow_tile(form, columns));
  if (form.grouped) {
    // A matrix of many waves stands for all, so that both products of a layer get the same tile.
    const Sizes large{sizes.tokens, 1 << 16, 1 << 12, sizes.experts};
    return fastest(form, large, limits, kWideShapes.front(), std::array{narrow_tile(form, 64)});
  }
  return fastest(form, sizes, limits, wide_tile(form, sizes, limits), kWideShapes);
}

Proposal propose_packed_portable(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  Shape shape{.warpgroups = 1,
              .slabs = 2,
              .columns = columns_for(form, sizes, 64),
              .token_rows = false,
              .panels = 2,
              .cluster = 1};
  const int stage_bytes = shape.token_bytes() + record_weight_bytes(form, shape);
  shape.blocks_per_sm = 2 * stage_bytes <= limits.shared_bytes_for(2) ? 2 : 1;
  return {shape, splits_to_fill(form, shape, sizes, limits)};
}

int record_weight_bytes(const Form& form, const Shape& shape) {
  const int records =
      shape.tile_channels() / kSlabChannels * Config{form, shape}.step_depth() / kRecordDepth;
  return round_up(records * RecordLayout::of(form).bytes(), 1024);
}

}  // namespace pagewarp::gemm
