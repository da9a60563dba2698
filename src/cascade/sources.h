// The kernels of a cascade. Each `spec` has been checked.
#pragma once

#include <vector>

#include "merge/kernels/problem.h"
#include "pagewarp/cascade.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::cascade {

merge::Config merge_config(const CascadeSpec& spec);

/// Every kernel that such a plan launches on such a device, for runs with these features of
/// attention. It needs no GPU.
std::vector<KernelSource> kernel_sources(const CascadeSpec& spec, const DeviceLimits& limits,
                                         u32 features = 0);

}  // namespace pagewarp::cascade
