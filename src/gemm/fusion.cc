#include "gemm/fusion.h"

#include "gemm/kernels/packed_layout.h"

namespace pagewarp::gemm {

Fusion possible_fusion(const Config& config, int channels, const DeviceLimits& limits,
                       Fusion wanted) {
  const auto& [form, shape] = config;
  if (!limits.hopper_kernels || !form.grouped || operand_bytes(form.type) != 2) return {};
  // A packed slab is fetched whole, so the second half must begin at one.
  const bool has_halves = form.weights == Weights::kPlain || channels % (2 * kSlabChannels) == 0;
  const bool can_gate = has_halves && shape.slabs == 2 && !shape.token_rows;
  return {.gate = can_gate ? wanted.gate : Gate::kNone,
          .gathers = wanted.gathers && shape.cluster == 1};
}

}  // namespace pagewarp::gemm
