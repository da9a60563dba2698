// NVIDIA's run-time compiler. nvrtc_search.h decides which copy of it a process uses.
#pragma once

#include <cstddef>
#include <string>

#include "runtime/compile.h"
#include "runtime/cuda_version.h"
#include "runtime/program.h"

namespace pagewarp {

inline constexpr int kNvrtcInvalidOption = 5;

/// The entry points, under NVRTC's own names. Each returns 0 for success.
struct NvrtcFunctions {
  int (*nvrtcVersion)(int* major, int* minor);
  const char* (*nvrtcGetErrorString)(int result);
  int (*nvrtcCreateProgram)(void** program, const char* text, const char* name, int header_count,
                            const char* const* header_texts, const char* const* header_names);
  int (*nvrtcCompileProgram)(void* program, int option_count, const char* const* options);
  int (*nvrtcGetProgramLogSize)(void* program, std::size_t* bytes);
  int (*nvrtcGetProgramLog)(void* program, char* log);
  int (*nvrtcGetCUBINSize)(void* program, std::size_t* bytes);
  int (*nvrtcGetCUBIN)(void* program, char* cubin);
  int (*nvrtcDestroyProgram)(void** program);
};

// clang-format off
/// Applies X to the name of each member of NvrtcFunctions.
#define PW_NVRTC_FUNCTIONS(X)                                                            \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcCreateProgram) X(nvrtcCompileProgram)    \
  X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN)  \
  X(nvrtcDestroyProgram)
// clang-format on

class Nvrtc {
 public:
  /// Opens a library by path or by name. Throws Error if it is missing or is not NVRTC.
  explicit Nvrtc(const std::string& library_name);

  [[nodiscard]] CudaVersion version() const { return version_; }
  [[nodiscard]] const std::string& path() const { return path_; }

  /// Throws Error with the config and the first error. Threads may compile at the same time.
  [[nodiscard]] CompiledKernel compile(const Program& program) const;

 private:
  void load_builtins() const;
  [[nodiscard]] void* create(const Program& program) const;
  [[nodiscard]] std::string log_of(void* handle) const;
  [[nodiscard]] std::string cubin_of(void* handle) const;
  void check(int result, const char* action) const;
  [[noreturn]] void fail(const KernelSource& source, int result, const std::string& log) const;

  NvrtcFunctions api_{};
  CudaVersion version_;
  std::string path_;
};

}  // namespace pagewarp
