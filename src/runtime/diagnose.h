// What `pagewarp doctor` reports.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace pagewarp {

enum class Severity : std::uint8_t {
  kOk,
  kWarning,  ///< pagewarp works, but without a GPU, a compiler or a cache.
  kError,    ///< Something that is installed or set does not work.
};

struct Finding {
  std::string topic;  ///< "driver", "gpu", "nvrtc", "cache", "compile" or "run".
  std::string detail;
  std::string remedy;  ///< Empty if there is nothing to do.
  Severity severity = Severity::kOk;
};

/// Looks at the driver, the GPUs, NVRTC and the cache, compiles one small kernel, and runs it on
/// each GPU. Problems become findings, not exceptions. Having no GPU is not a kError.
std::vector<Finding> diagnose();

}  // namespace pagewarp
