// The two ends of a layer of experts on the CPU.
#pragma once

#include "moe/kernels/problem.h"

namespace pagewarp::moe {

void run_on_cpu(const Config& config, const Scatter& scatter);
void run_on_cpu(const Config& config, const Combine& combine);

}  // namespace pagewarp::moe
