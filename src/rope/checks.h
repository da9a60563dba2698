// Turns the arguments of `apply_rope` into what the back ends take, or refuses them.
#pragma once

#include "core/checks.h"
#include "pagewarp/rope.h"
#include "rope/kernels/problem.h"

namespace pagewarp::rope {

using HostArgs = Args<kMaxComputedPairs>;

/// Fills in `args`, but for turns that nothing reads. `cache` may be null.
Config check_rope(const Checker& check, const RopeTensors& tensors, const RopeCache* cache,
                  const RopeOptions& options, HostArgs& args);

}  // namespace pagewarp::rope
