// From a kernel's source to its cubin. It needs no GPU, and may be used from any thread.
#pragma once

#include <string>

#include "runtime/kernel_source.h"

namespace pagewarp {

struct Program;

struct CompiledKernel {
  std::string cubin;
  std::string log;          ///< The compiler's warnings and ptxas's report of registers and spills.
  bool from_cache = false;  ///< Whether this call was spared the compile.
};

/// Reads the kernel from the disk cache, or else compiles and stores it. Threads that ask for the
/// same kernel share one compile. Throws Error, with the config and the compiler's first error.
CompiledKernel fetch_cubin(const KernelSource& source);
CompiledKernel fetch_cubin(const Program& program);

/// Adds a folder in which to look for NVRTC, such as the lib folder of one of NVIDIA's wheels.
/// It has no effect once a compiler has been loaded.
void add_nvrtc_search_directory(std::string directory);

}  // namespace pagewarp
