// What the bindings need of `packed_gemm` besides the call.
#pragma once

#include <cstddef>

#include "pagewarp/packed.h"

namespace pagewarp::packed {

/// Checks all but the workspace, and returns how much of one the call would use.
std::size_t wanted_workspace_bytes(const PackedWeights& weights, const PackedGemmTensors& tensors);

}  // namespace pagewarp::packed
