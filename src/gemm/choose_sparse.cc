// The shapes of kSparseFp8 and kSparseInt4. A step is one record.
#include <bit>

#include "gemm/packed.h"
#include "gemm/sparse.h"

namespace pagewarp::gemm {

Proposal propose_sparse_hopper(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  const auto columns =
      static_cast<int>(std::bit_ceil(static_cast<u32>(clamp(sizes.tokens, 16, 128))));
  const i64 wide_tiles = i64{ceil_div(sizes.tokens, columns)} * ceil_div(sizes.channels, 256);
  const bool wide = 3 * wide_tiles >= i64{2} * limits.sms;
  const Shape shape{.warpgroups = 2,
                    .slabs = wide ? 2 : 1,
                    .columns = columns,
                    .token_rows = false,
                    .panels = operand_bytes(form.type),
                    .cluster = sizes.tokens > columns ? 2 : 1,
                    .blocks_per_sm = !wide && columns <= 32 ? 2 : 1};
  return {shape, splits_to_fill(form, shape, sizes, limits)};
}

Proposal propose_sparse_portable(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  Proposal proposal = propose_packed_portable(form, sizes, limits);
  proposal.shape.panels = operand_bytes(form.type);
  return proposal;
}

}  // namespace pagewarp::gemm
