// Routing on the CPU.
#pragma once

#include "routing/kernels/problem.h"

namespace pagewarp::routing {

void run_on_cpu(const Config& config, const Problem& problem);

}  // namespace pagewarp::routing
