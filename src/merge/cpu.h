// Merging attention states on the CPU.
#pragma once

#include "merge/kernels/problem.h"

namespace pagewarp::merge {

void run_on_cpu(const Config& config, const Problem& problem);

}  // namespace pagewarp::merge
