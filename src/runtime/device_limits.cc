#include "runtime/device_limits.h"

#include <algorithm>
#include <array>
#include <string>

#include "core/environment.h"
#include "pagewarp/error.h"

namespace pagewarp {
namespace {

struct Architecture {
  int arch;
  int typical_sms;
  int shared_kib_per_sm;

  [[nodiscard]] std::string name() const { return "sm_" + std::to_string(arch); }
};

constexpr std::array<Architecture, 10> kArchitectures = {{
    {80, 108, 164},   // A100
    {86, 84, 100},    // A40
    {87, 16, 164},    // Jetson Orin
    {89, 142, 100},   // L40S
    {90, 132, 228},   // H100
    {100, 148, 228},  // B200
    {103, 148, 228},  // B300
    {110, 20, 228},   // Jetson Thor
    {120, 170, 100},  // RTX 5090
    {121, 48, 100},   // DGX Spark
}};

std::string architecture_names() {
  std::string names;
  for (const Architecture& known : kArchitectures)
    names += (names.empty() ? "" : ", ") + known.name();
  return names;
}

}  // namespace

DeviceLimits limits_of_arch(int arch) {
  const auto known = std::ranges::find(kArchitectures, arch, &Architecture::arch);
  if (known == kArchitectures.end()) {
    throw ValueError("the architecture is sm_" + std::to_string(arch) + "; it must be one of " +
                     architecture_names());
  }
  return {.arch = arch,
          .feature_arch = arch,
          .hopper_kernels = arch == kHopperArch,
          .sms = known->typical_sms,
          .shared_bytes_per_block = (known->shared_kib_per_sm - 1) * 1024,
          .shared_bytes_per_sm = known->shared_kib_per_sm * 1024};
}

DeviceLimits apply_kernel_set(DeviceLimits limits) {
  return apply_kernel_set(limits, environment("PAGEWARP_KERNELS"));
}

DeviceLimits apply_kernel_set(DeviceLimits limits, std::string_view kernel_set) {
  if (kernel_set.empty() || kernel_set == "auto") return limits;
  limits.hopper_kernels = false;
  if (kernel_set == "portable") return limits;
  for (const Architecture& known : kArchitectures) {
    if (kernel_set != "portable:" + known.name()) continue;
    const DeviceLimits other = limits_of_arch(known.arch);
    limits.feature_arch = std::min(limits.feature_arch, other.feature_arch);
    limits.shared_bytes_per_block =
        std::min(limits.shared_bytes_per_block, other.shared_bytes_per_block);
    limits.shared_bytes_per_sm = std::min(limits.shared_bytes_per_sm, other.shared_bytes_per_sm);
    return limits;
  }
  throw ValueError("the kernel set (PAGEWARP_KERNELS) is '" + std::string(kernel_set) +
                   "'; it must be auto, portable, or portable:ARCH with ARCH one of " +
                   architecture_names());
}

}  // namespace pagewarp
