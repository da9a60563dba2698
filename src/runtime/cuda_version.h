// The version of a driver or a compiler, and which of them go together.
#pragma once

#include <compare>
#include <string>

namespace pagewarp {

struct CudaVersion {
  int major = 0;
  int minor = 0;

  friend auto operator<=>(const CudaVersion&, const CudaVersion&) = default;
};

inline std::string to_string(CudaVersion version) {
  return std::to_string(version.major) + "." + std::to_string(version.minor);
}

inline constexpr int kOldestCudaMajor = 12;
inline constexpr int kNewestCudaMajor = 13;

/// A driver loads the cubins of its own major version, whatever the minor, and of earlier ones.
/// The gap is bounded so that a simulated driver, which calls itself 99, takes no real cubin.
constexpr bool driver_runs(int driver_major, int compiler_major) {
  constexpr int kLargestGap = 8;
  return compiler_major >= kOldestCudaMajor && compiler_major <= driver_major &&
         driver_major - compiler_major <= kLargestGap;
}

}  // namespace pagewarp
