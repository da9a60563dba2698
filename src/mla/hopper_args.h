// The shortcuts through which the Hopper kernel finds its keys: tensor maps, or a common stride.
#pragma once

#include "mla/kernels/hopper_args.h"
#include "mla/kernels/problem.h"
#include "mla/kernels/work.h"
#include "runtime/cuda_device.h"

namespace pagewarp::mla {

HopperArgs hopper_arguments(CudaDevice& device, const Config& config, const RunArgs& run);

}  // namespace pagewarp::mla
