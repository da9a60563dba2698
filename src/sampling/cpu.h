// Sampling on the CPU.
#pragma once

#include "sampling/kernels/problem.h"

namespace pagewarp::sampling {

void run_on_cpu(Config config, const Problem& problem);

}  // namespace pagewarp::sampling
