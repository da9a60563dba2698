// The shapes of kSparseFp8 and kSparseInt4. A step is one record.
#include <bit>
#include <utility>

#include "gemm/choose_fastest.h"
#include "gemm/packed.h"
#include "gemm/sparse.h"

namespace pagewarp::gemm {
namespace {

Timed tile_of(const Form& form, const Sizes& sizes, int slabs) {
  const auto columns =
      static_cast<int>(std::bit_ceil(static_cast<u32>(clamp(sizes.tokens, 16, 128))));
  const Shape shape{.warpgroups = 2,
                    .slabs = slabs,
                    .columns = columns,
                    .token_rows = false,
                    .panels = operand_bytes(form.type),
                    .cluster = sizes.tokens > columns ? 2 : 1,
                    .blocks_per_sm = slabs == 1 && columns <= 32 ? 2 : 1};
  return timed(form, shape, 80 + (shape.rows() * (0.5 + (0.012 * columns * shape.panels))));
}

}  // namespace

Proposal propose_sparse_hopper(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  Timed usual = tile_of(form, sizes, 2);
  Timed rival = tile_of(form, sizes, 1);
  if (3 * sizes.tiles(usual.shape) < i64{2} * limits.sms) std::swap(usual, rival);
  return sizes.tokens <= usual.shape.tile_tokens()
             ? faster_for_one_tile(form, sizes, limits, usual, rival)
             : fastest(form, sizes, limits, usual, {&rival, 1});
}

Proposal propose_sparse_portable(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  Proposal proposal = propose_packed_portable(form, sizes, limits);
  proposal.shape.panels = operand_bytes(form.type);
  return proposal;
}

}  // namespace pagewarp::gemm
