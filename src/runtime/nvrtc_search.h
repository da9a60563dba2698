// Which NVRTC this process compiles with, and whose cubins it accepts from the cache.
#pragma once

#include <vector>

#include "runtime/cuda_version.h"
#include "runtime/nvrtc.h"

namespace pagewarp {

/// Searches on first use, and keeps what it finds for the life of the process. Throws SetupError.
const Nvrtc& find_nvrtc();

/// Those of `versions` whose cubins may be used, best first. It loads no compiler, unless
/// PAGEWARP_NVRTC_LIBRARY asks for a certain one.
std::vector<CudaVersion> acceptable_compilers(std::vector<CudaVersion> versions);

}  // namespace pagewarp
