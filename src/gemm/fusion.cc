#include "gemm/fusion.h"

#include "gemm/kernels/packed_layout.h"
#include "runtime/tuning.h"

namespace pagewarp::gemm {
namespace {

// None has been timed on a GPU.
constexpr int kGateByDefault = 0;
constexpr int kGatherByDefault = 0;
constexpr int kBareByDefault = 0;

Fusion kept(Fusion fusion, bool gate, bool gather, bool bare) {
  return {.gate = gate ? fusion.gate : Gate::kNone,
          .gathers = gather && fusion.gathers,
          .bare = bare && fusion.bare};
}

}  // namespace

Fusion enabled_fusion(Fusion offered) {
  const Tuning tuning;
  const bool gate = tuning.take("gemm", "gate").value_or(kGateByDefault) != 0;
  const bool gather = tuning.take("gemm", "gather").value_or(kGatherByDefault) != 0;
  const bool bare = tuning.take("gemm", "bare").value_or(kBareByDefault) != 0;
  return kept(offered, gate, gather, bare);
}

Fusion possible_fusion(const Config& config, int channels, const DeviceLimits& limits,
                       Fusion wanted) {
  const auto& [form, shape] = config;
  if (!limits.hopper_kernels || !form.grouped) return {};
  if (operand_bytes(form.type) != 2) return kept(wanted, false, false, true);
  // A packed slab is fetched whole, so the second half must begin at one.
  const bool has_halves = form.weights == Weights::kPlain || channels % (2 * kSlabChannels) == 0;
  return kept(wanted, has_halves && shape.slabs == 2 && !shape.token_rows, shape.cluster == 1,
              true);
}

}  // namespace pagewarp::gemm
