// The CUDA driver: libcuda.so.1, or the library that PAGEWARP_DRIVER_LIBRARY names.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/cuda_version.h"
#include "runtime/driver_types.h"

namespace pagewarp {

struct Driver : cu::Functions {
  std::string path;
  CudaVersion version;
  int device_count = 0;

  /// Loads and starts the driver on first use. Throws SetupError.
  static const Driver& get();

  /// Throws Error unless `result` is success. `action` completes "CUDA failed to ...".
  void check(cu::Result result, std::string_view action) const {
    if (result != cu::kSuccess) fail(result, action);
  }

  [[noreturn]] void fail(cu::Result result, std::string_view action) const;
  [[nodiscard]] std::string describe(cu::Result result) const;
};

/// Empty if there is no working driver. It does not start CUDA, so the process may still fork.
std::optional<CudaVersion> installed_driver_version();

}  // namespace pagewarp
