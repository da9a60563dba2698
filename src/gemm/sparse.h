// The host's part of the formats kSparseFp8 and kSparseInt4.
#pragma once

#include "gemm/formats.h"
#include "gemm/kernels/problem.h"
#include "runtime/device_limits.h"

namespace pagewarp::gemm {

Proposal propose_sparse_hopper(const Form& form, const Sizes& sizes, const DeviceLimits& limits);
Proposal propose_sparse_portable(const Form& form, const Sizes& sizes, const DeviceLimits& limits);

void widen_sparse(const Form& form, const Problem& problem, int expert, int first_channel,
                  float* rows);

}  // namespace pagewarp::gemm
