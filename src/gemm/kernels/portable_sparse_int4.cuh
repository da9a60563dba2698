// The portable kernel for 2:4 sparse 4-bit weights.
#pragma once

#include "device/ptx/thread.cuh"
#include "gemm/kernels/portable.cuh"
#include "gemm/kernels/portable_sparse.cuh"
#include "gemm/kernels/sparse_operands.cuh"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

PW_KERNEL(gemm_portable, kThreads, kConfig.shape.blocks_per_sm, RunArgs) {
  run_portable<SparseWeights<SparseInt4Record>>(args);
}

}  // namespace pagewarp::gemm
