// The source text of MLA's kernels. It needs no GPU.
#pragma once

#include <cstdint>
#include <vector>

#include "mla/check_cache.h"
#include "mla/choose.h"
#include "mla/kernels/problem.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::mla {

/// A kernel, under the limits that its choice was made for.
struct KernelKey {
  enum class Role : std::uint8_t { kSchedule, kAttend, kMerge };

  Role role;
  DeviceLimits limits;
  Config config;

  static KernelKey schedule(const Choice& choice);
  static KernelKey attend(const Choice& choice, Element type, const CacheFormat& format);
  static KernelKey merge(const Choice& choice, Element type);

  friend bool operator==(const KernelKey&, const KernelKey&) = default;
};

/// In the form that `kernel_for` calls. A plan keeps the kernel set that it was made with, so the
/// second argument is not used.
KernelSource kernel_source(const KernelKey& key, const DeviceLimits& /*current*/ = {});

/// Every kernel that a plan, or sparse MLA, launches for these types.
std::vector<KernelSource> kernel_sources(const Choice& choice, Element type,
                                         const CacheFormat& format);

}  // namespace pagewarp::mla
