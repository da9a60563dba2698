// The source of a product's kernels. It needs no GPU.
#pragma once

#include <vector>

#include "gemm/kernels/problem.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::gemm {

/// The kernel that adds the splits of a product. Every weight format shares it.
struct SumConfig {
  bool integers;
  Element out_type;

  static constexpr SumConfig of(const Form& form) {
    return {form.type == Operand::kI8, form.out_type};
  }
  friend bool operator==(const SumConfig&, const SumConfig&) = default;
};

KernelSource kernel_source(const Config& config, const DeviceLimits& limits);
KernelSource kernel_source(SumConfig config, const DeviceLimits& limits);

/// Every kernel that products with these weights can launch, for any number of tokens. Each has
/// as much of the form's fusion as it can.
std::vector<KernelSource> kernel_sources(const Form& form, int channels, int depth, int experts,
                                         const DeviceLimits& limits);

}  // namespace pagewarp::gemm
