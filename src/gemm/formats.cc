#include "gemm/formats.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "gemm/packed.h"
#include "gemm/plain.h"
#include "gemm/sparse.h"
#include "pagewarp/error.h"

namespace pagewarp::gemm {
namespace {

constexpr int kLeastSplitPanels = 4;
constexpr int kMostSplits = 16;

constexpr std::array kFormats{
    Format{Weights::kPlain,
           {"hopper_plain.cuh", propose_plain_hopper, plain_weight_bytes},
           {"portable_plain.cuh", propose_portable, plain_weight_bytes},
           widen_plain},
    Format{Weights::kBlockScaled,
           {"hopper_block.cuh", propose_plain_hopper, plain_weight_bytes},
           {"portable_block.cuh", propose_portable, plain_weight_bytes},
           widen_plain},
    Format{Weights::kInt4,
           {"hopper_packed.cuh", propose_packed_hopper, record_weight_bytes},
           {"portable_packed.cuh", propose_packed_portable, record_weight_bytes},
           widen_packed},
    Format{Weights::kInt8,
           {"hopper_packed.cuh", propose_packed_hopper, record_weight_bytes},
           {"portable_packed.cuh", propose_packed_portable, record_weight_bytes},
           widen_packed},
    Format{Weights::kSparseFp8,
           {"hopper_sparse_fp8.cuh", propose_sparse_hopper, record_weight_bytes},
           {"portable_sparse_fp8.cuh", propose_sparse_portable, record_weight_bytes},
           widen_sparse},
    Format{Weights::kSparseInt4,
           {"hopper_sparse_int4.cuh", propose_sparse_hopper, record_weight_bytes},
           {"portable_sparse_int4.cuh", propose_sparse_portable, record_weight_bytes},
           widen_sparse},
};

}  // namespace

const Format& format_of(Weights weights) {
  const auto* format = std::ranges::find(kFormats, weights, &Format::weights);
  if (format == kFormats.end()) throw Error("gemm: no kernel reads this format of weights");
  return *format;
}

int Sizes::busy_expert_tokens() const {
  const double mean = static_cast<double>(tokens) / experts;
  return lesser(tokens, static_cast<int>(std::ceil(mean + (2 * std::sqrt(mean)))));
}

int most_splits(const Form& form, const Sizes& sizes) {
  if (form.grouped) return 1;
  const int panels = ceil_div(sizes.depth * operand_bytes(form.type), 128);
  return clamp(panels / kLeastSplitPanels, 1, kMostSplits);
}

Splits splits_to_fill(const Form& form, const Shape& shape, const Sizes& sizes,
                      const DeviceLimits& limits) {
  const i64 tiles = tiles_of(shape, sizes.tokens, sizes.channels) * shape.cluster;
  const auto filling = static_cast<int>(i64{limits.sms} * shape.blocks_per_sm / tiles);
  return {clamp(filling, 1, most_splits(form, sizes))};
}

Proposal propose_portable(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  const int tokens = form.grouped ? sizes.busy_expert_tokens() : sizes.tokens;
  // Formats that scale their sums along the depth hold two sets of them.
  const int widest = form.weights == Weights::kPlain ? 128 : 64;
  Shape shape{.warpgroups = 1,
              .slabs = 2,
              .columns = tokens <= 16 ? 16 : (tokens <= 64 ? 64 : widest),
              .token_rows = false,
              .panels = 1,
              .cluster = 1};
  const int stage_bytes = shape.token_bytes() + plain_weight_bytes(form, shape);
  shape.blocks_per_sm = 2 * stage_bytes <= limits.shared_bytes_for(2) ? 2 : 1;
  return {shape, splits_to_fill(form, shape, sizes, limits)};
}

}  // namespace pagewarp::gemm
