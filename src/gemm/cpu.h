// Products of every weight format on the CPU.
#pragma once

#include "gemm/kernels/problem.h"

namespace pagewarp::gemm {

constexpr int kCpuTileTokens = 32;

void run_on_cpu(const Form& form, const Problem& problem);

}  // namespace pagewarp::gemm
