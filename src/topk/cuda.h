// Top-k on a CUDA device.
#pragma once

#include <cstdint>
#include <vector>

#include "pagewarp/tensor.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"
#include "topk/kernels/problem.h"

namespace pagewarp::topk {

/// Rows that fit in a block's registers, longer ones, and longer ones that a cluster shares or that
/// need a band. Each kind has a kernel, as each would lose by the registers or the branches of the
/// next.
enum class Rows : std::uint8_t { kShort, kLong, kShared };

struct KernelChoice {
  Element type;
  Rows rows;

  friend bool operator==(const KernelChoice&, const KernelChoice&) = default;
};

/// Those that serve every call on scores of a type.
std::vector<KernelChoice> kernel_choices(Element type, const DeviceLimits& limits);

/// It needs no GPU.
KernelSource kernel_source(KernelChoice choice, const DeviceLimits& limits);

void run_on_cuda(int device_index, Element type, Problem problem, Stream stream);

}  // namespace pagewarp::topk
