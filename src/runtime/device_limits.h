// What kernel choice knows about a GPU. It is plain data, so choices can be tested anywhere.
#pragma once

#include <algorithm>
#include <string_view>

namespace pagewarp {

inline constexpr int kOldestArch = 80;
inline constexpr int kHopperArch = 90;

struct DeviceLimits {
  int arch = 0;          ///< The compute capability that the cubin must load on: 80, 90, 120.
  int feature_arch = 0;  ///< Whose instructions kernels may use; at most `arch`.
  bool hopper_kernels = false;  ///< Whether to use the wgmma and TMA kernel set.
  int sms = 0;
  int shared_bytes_per_block = 0;  ///< With opt-in.
  int shared_bytes_per_sm = 0;     ///< Of which each resident block also takes 1024.

  /// The most shared memory that each of so many resident blocks can have.
  [[nodiscard]] constexpr int shared_bytes_for(int blocks_per_sm) const {
    return std::min(shared_bytes_per_block, (shared_bytes_per_sm / blocks_per_sm) - 1024);
  }

  friend bool operator==(const DeviceLimits&, const DeviceLimits&) = default;
};

/// The limits of a typical GPU of an architecture, for compiling without one. Throws ValueError
/// for an architecture that is not supported.
DeviceLimits limits_of_arch(int arch);

/// Applies PAGEWARP_KERNELS as it is set now: unset or "auto", "portable", or "portable:sm_86",
/// which also takes that architecture's shared memory and instructions where they are less.
DeviceLimits apply_kernel_set(DeviceLimits limits);

/// The same, for a given value of that variable. Both throw ValueError for any other value.
DeviceLimits apply_kernel_set(DeviceLimits limits, std::string_view kernel_set);

/// Of so many SMs, or places for blocks on them, those that clusters of over two blocks can count
/// on. A cluster must lie within one group of SMs, so some are left over.
constexpr int usable_by_large_clusters(int places) { return places * 7 / 8; }

}  // namespace pagewarp
