// The shapes of kInt4 and kInt8.
#include <bit>

#include "gemm/kernels/packed_layout.h"
#include "gemm/packed.h"

namespace pagewarp::gemm {
namespace {

int columns_for(const Form& form, const Sizes& sizes, int widest) {
  const int tokens = form.grouped ? sizes.busy_expert_tokens() : sizes.tokens;
  return static_cast<int>(std::bit_ceil(static_cast<u32>(clamp(tokens, 16, widest))));
}

bool fills_gpu(const Shape& shape, const Sizes& sizes, const DeviceLimits& limits) {
  const i64 tiles = i64{ceil_div(sizes.tokens, shape.tile_tokens())} *
                    ceil_div(sizes.channels, shape.tile_channels());
  return 3 * tiles >= i64{2} * limits.sms;
}

}  // namespace

Proposal propose_packed_hopper(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  Shape shape{.warpgroups = 4,
              .slabs = 1,
              .columns = columns_for(form, sizes, 128),
              .token_rows = false,
              .panels = 2,
              .cluster = 1,
              .blocks_per_sm = 1};
  if (shape.columns <= 32 && form.weights == Weights::kInt4) shape.panels = 4;
  if (shape.columns == 128) {
    shape.warpgroups = 2;
    shape.slabs = 2;
    if (!form.grouped && !fills_gpu(shape, sizes, limits)) shape.slabs = 1;
    if (!form.grouped && sizes.tokens > shape.columns) shape.cluster = 2;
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
  shape.blocks_per_sm = 2 * ((2 * stage_bytes) + 1024) <= limits.shared_bytes_per_sm ? 2 : 1;
  return {shape, splits_to_fill(form, shape, sizes, limits)};
}

int record_weight_bytes(const Form& form, const Shape& shape) {
  const int records =
      shape.tile_channels() / kSlabChannels * Config{form, shape}.step_depth() / kRecordDepth;
  return round_up(records * RecordLayout::of(form).bytes(), 1024);
}

}  // namespace pagewarp::gemm
