// The host's part of the formats kInt4 and kInt8.
#pragma once

#include "gemm/formats.h"
#include "gemm/kernels/problem.h"
#include "runtime/device_limits.h"

namespace pagewarp::gemm {

Proposal propose_packed_hopper(const Form& form, const Sizes& sizes, const DeviceLimits& limits);
Proposal propose_packed_portable(const Form& form, const Sizes& sizes, const DeviceLimits& limits);

/// Of a stage that holds whole records, of any packed format.
int record_weight_bytes(const Form& form, const Shape& shape);

void widen_packed(const Form& form, const Problem& problem, int expert, int first_channel,
                  float* rows);

}  // namespace pagewarp::gemm
