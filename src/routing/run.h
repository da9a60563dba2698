// Runs a checked routing on any back end.
#pragma once

#include "pagewarp/tensor.h"
#include "routing/checks.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::routing {

/// It needs no GPU.
KernelSource kernel_source(const Config& config, const DeviceLimits& limits);

void run(const Routing& routing, Stream stream);

}  // namespace pagewarp::routing
