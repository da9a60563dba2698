// Top-k on a CUDA device.
#pragma once

#include "pagewarp/tensor.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"
#include "topk/kernels/problem.h"

namespace pagewarp::topk {

/// Two kernels serve every call on scores of a type. That for short rows takes fewer registers.
struct KernelChoice {
  Element type;
  bool long_rows;

  friend bool operator==(const KernelChoice&, const KernelChoice&) = default;
};

/// It needs no GPU.
KernelSource kernel_source(KernelChoice choice, const DeviceLimits& limits);

void run_on_cuda(int device_index, Element type, Problem problem, Stream stream);

}  // namespace pagewarp::topk
