// The shapes of kInt4 and kInt8.
#include <algorithm>
#include <array>
#include <bit>

#include "gemm/kernels/packed_layout.h"
#include "gemm/packed.h"

namespace pagewarp::gemm {
namespace {

int columns_for(const Form& form, const Sizes& sizes, int widest) {
  const int tokens = form.grouped ? sizes.busy_expert_tokens() : sizes.tokens;
  return static_cast<int>(std::bit_ceil(static_cast<u32>(clamp(tokens, 16, widest))));
}

constexpr Shape hopper_shape(int warpgroups, int slabs, int columns) {
  return {.warpgroups = warpgroups,
          .slabs = slabs,
          .columns = columns,
          .token_rows = false,
          .panels = 2,
          .cluster = 1,
          .blocks_per_sm = 1};
}

/// A shape for many tokens, and the nanoseconds that an H100 takes over one of its steps.
struct Timed {
  Shape shape;
  int step_ns;
};

constexpr std::array kWideShapes{
    Timed{hopper_shape(2, 2, 128), 1310}, Timed{hopper_shape(2, 1, 128), 700},
    Timed{hopper_shape(2, 2, 96), 1130}, Timed{hopper_shape(2, 1, 192), 1020}};
constexpr std::array kClusterShapes{Timed{hopper_shape(2, 2, 128), 1340},
                                    Timed{hopper_shape(2, 1, 208), 1090}};
constexpr int kSplitBytesPerNs = 2000;  ///< Of partial sums, written and read back.
constexpr int kClusterTokens = 1024;    ///< Past this, sharing the tokens' loads pays.

i64 estimated_ns(const Timed& timed, const Form& form, const Sizes& sizes,
                 const DeviceLimits& limits) {
  const int splits = splits_to_fill(form, timed.shape, sizes, limits);
  const i64 waves = ceil_div<i64>(sizes.tiles(timed.shape) * splits, limits.sms);
  const i64 partial_bytes = splits == 1 ? 0 : i64{4} * splits * sizes.tokens * sizes.channels;
  return (waves * ceil_div(sizes.depth, kRecordDepth * splits) * timed.step_ns) +
         (partial_bytes / kSplitBytesPerNs);
}

Shape wide_shape(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  const auto* best = std::ranges::min_element(kWideShapes, {}, [&](const Timed& timed) {
    return estimated_ns(timed, form, sizes, limits);
  });
  if (best != kWideShapes.begin() || sizes.tokens <= kClusterTokens) return best->shape;
  const auto& [square, tall] = kClusterShapes;
  // Three of the tall tile's stages fit only with 4-bit weights.
  const bool is_tall =
      form.weights == Weights::kInt4 &&
      estimated_ns(tall, form, sizes, limits) < estimated_ns(square, form, sizes, limits);
  Shape shape = is_tall ? tall.shape : square.shape;
  shape.cluster = 2;
  return shape;
}

}  // namespace

Proposal propose_packed_hopper(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  const int columns = columns_for(form, sizes, 128);
  Shape shape = hopper_shape(4, 1, columns);
  if (columns == 128) {
    shape = form.grouped ? hopper_shape(2, 2, columns) : wide_shape(form, sizes, limits);
  } else if (columns <= 32 && !form.grouped) {
    shape.warpgroups = 2;
    shape.blocks_per_sm = 2;
    // More loads in flight only queue.
    if (form.weights == Weights::kInt4 && columns == 16) shape.stages = 5;
  }
  return {shape, splits_to_fill(form, shape, sizes, limits)};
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
