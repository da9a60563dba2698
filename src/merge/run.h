// A checked merge, on any device. A cascade ends with one.
#pragma once

#include "merge/kernels/problem.h"
#include "pagewarp/tensor.h"

namespace pagewarp::merge {

void run(Device device, const Config& config, const Problem& problem, Stream stream);

}  // namespace pagewarp::merge
