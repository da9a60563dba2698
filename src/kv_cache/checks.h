// Turns the arguments of `append_kv` into what the back ends take, or refuses them.
#pragma once

#include "core/checks.h"
#include "kv_cache/kernels/problem.h"
#include "pagewarp/kv_cache.h"

namespace pagewarp::kv_cache {

struct Append {
  Config config;
  Problem problem;
};

Append check_append(const Checker& check, const AppendTensors& tensors,
                    const AppendOptions& options);

}  // namespace pagewarp::kv_cache
