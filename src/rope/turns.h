// The computed frequencies of `apply_rope`, as its back ends take them.
#pragma once

#include <array>
#include <optional>

#include "pagewarp/rope.h"
#include "rope/kernels/problem.h"

namespace pagewarp::rope {

using Turns = std::array<u64, kMaxComputedPairs>;

/// Each thread remembers its last few results, so a model's layers compute them only once. The
/// reference is valid until the thread's next call.
const Turns& turns_of(const Rope& rope, const std::optional<RopeRamp>& ramp, int pairs);

}  // namespace pagewarp::rope
