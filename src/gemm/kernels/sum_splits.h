// The arguments of the kernel that adds the splits of a product. Host and device share them.
#pragma once

#include "device/types.h"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

constexpr int kSumThreads = 128;
constexpr int kSumChannels = 4;  ///< Of each thread.

struct SumArgs {
  RunArgs run;
  Shape shape;            ///< Of the product's kernel.
  Divisor token_threads;  ///< Of a block's tile, like the next.
  Divisor tile_tokens;
};

}  // namespace pagewarp::gemm
