// Rotary embeddings on the CPU.
#pragma once

#include "rope/checks.h"
#include "rope/kernels/problem.h"

namespace pagewarp::rope {

void run_on_cpu(const Config& config, const HostArgs& args);

}  // namespace pagewarp::rope
