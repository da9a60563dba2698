// Products of every weight format on a CUDA device.
#pragma once

#include <cstddef>

#include "gemm/kernels/problem.h"
#include "pagewarp/tensor.h"

namespace pagewarp::gemm {

void run_on_cuda(int device_index, const Form& form, const Problem& problem, void* workspace,
                 std::size_t workspace_bytes, Stream stream, const u32* row_offsets);

}  // namespace pagewarp::gemm
