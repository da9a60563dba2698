// Appending to a cache on the CPU.
#pragma once

#include "kv_cache/kernels/problem.h"

namespace pagewarp::kv_cache {

void run_on_cpu(const Config& config, const Problem& problem);

}  // namespace pagewarp::kv_cache
