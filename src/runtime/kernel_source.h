// One specialisation of a kernel, ready to compile.
#pragma once

#include <compare>
#include <string>

namespace pagewarp {

struct KernelSource {
  std::string entry;     ///< The name of its `extern "C" __global__` function.
  std::string text;      ///< A few lines that define the config and include embedded sources.
  int arch = 0;          ///< As in DeviceLimits. Architecture 90 compiles for sm_90a.
  int feature_arch = 0;  ///< Reaches the source as the macro PW_FEATURE_ARCH.
  int threads = 0;
  int shared_bytes = 0;  ///< Dynamic. No kernel has static shared memory.
  int cluster = 1;       ///< Blocks in a cluster (sm_90). A launch has a multiple of it.

  friend auto operator<=>(const KernelSource&, const KernelSource&) = default;
};

}  // namespace pagewarp
