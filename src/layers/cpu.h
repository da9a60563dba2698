// Norms, gates and quantisers on the CPU.
#pragma once

#include "layers/kernels/problem.h"

namespace pagewarp::layers {

void run_on_cpu(const Config& config, const Problem& problem);

}  // namespace pagewarp::layers
