// The arguments of the kernel that adds the splits of a product. Host and device share them.
#pragma once

#include "device/types.h"
#include "gemm/kernels/problem.h"

namespace pagewarp::gemm {

constexpr int kSumThreads = 128;
constexpr int kSumChannels = 4;  ///< Of each thread.

struct SumArgs {
  Problem problem;
  const u32* partials;  ///< As in RunArgs.
  int splits;
  Divisor token_threads;
};

}  // namespace pagewarp::gemm
