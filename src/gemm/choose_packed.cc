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

/// On an H100, more loads in flight only queue.
constexpr Shape with_five_stages(Shape shape) {
  shape.stages = 5;
  return shape;
}

constexpr std::array<Timed, 13> tiles_with(Timed widest, Timed narrowest) {
  return {widest,
          Timed{tile_of(2, 2, 128, 2), 1280},
          Timed{tile_of(2, 1, 176, 2), 847},
          Timed{tile_of(2, 1, 144, 2), 751},
          Timed{tile_of(2, 1, 128, 2), 693},
          Timed{tile_of(2, 1, 112, 2), 637},
          Timed{tile_of(2, 1, 96, 2), 574},
          Timed{tile_of(2, 1, 64, 2), 510},
          Timed{two_an_sm(tile_of(1, 1, 64, 2)), 329, 526},
          Timed{two_an_sm(tile_of(2, 1, 32, 2)), 478, 828},
          Timed{two_an_sm(tile_of(1, 1, 32, 2)), 305, 422},
          Timed{two_an_sm(tile_of(1, 1, 16, 4)), 728, 955},
          narrowest};
}

// Three stages of 208 tokens fit only with 4-bit weights.
constexpr std::array kInt4Tiles =
    tiles_with({in_clusters(tile_of(2, 1, 208, 2)), 970},
               {with_five_stages(two_an_sm(tile_of(2, 1, 16, 2))), 469, 729});
constexpr std::array kInt8Tiles = tiles_with({in_clusters(tile_of(2, 2, 128, 2)), 1280},
                                             {two_an_sm(tile_of(2, 1, 16, 2)), 469, 729});

/// They have two slabs, so that they can apply the gate.
constexpr std::array kExpertTiles{Timed{tile_of(2, 2, 128, 2), 1162},
                                  Timed{tile_of(2, 2, 96, 2), 1020},
                                  Timed{tile_of(2, 2, 64, 2), 818}};

}  // namespace

Proposal propose_packed_hopper(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  if (!form.grouped) {
    return fastest(form, sizes, limits, form.weights == Weights::kInt4 ? kInt4Tiles : kInt8Tiles);
  }
  const int columns = columns_for(form, sizes, 128);
  if (columns < 128) return {tile_of(2, 2, columns, 2)};
  // A matrix of many waves stands for all, so that both products of a layer get the same tile.
  return fastest(form, {sizes.tokens, 1 << 16, 1 << 12, sizes.experts}, limits, kExpertTiles);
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
