// Top-k on the CPU.
#pragma once

#include "topk/kernels/problem.h"

namespace pagewarp::topk {

void run_on_cpu(Element type, const Problem& problem);

}  // namespace pagewarp::topk
