#include "runtime/device_limits.h"

#include <gtest/gtest.h>

#include "pagewarp/error.h"
#include "support/scoped_variable.h"
#include "support/thrown.h"

namespace pagewarp::test {
namespace {

DeviceLimits with_kernel_set(int arch, const char* setting) {
  const ScopedVariable variable("PAGEWARP_KERNELS", setting);
  return apply_kernel_set(limits_of_arch(arch));
}

TEST(DeviceLimits, FollowTheArchitecture) {
  EXPECT_EQ(limits_of_arch(80).shared_bytes_per_block, 166912);
  EXPECT_EQ(limits_of_arch(86).shared_bytes_per_block, 101376);
  EXPECT_EQ(limits_of_arch(90).shared_bytes_per_block, 232448);
  EXPECT_EQ(limits_of_arch(90).shared_bytes_per_sm, 233472);
  for (const int arch : {80, 86, 87, 89, 90, 100, 103, 110, 120, 121}) {
    EXPECT_EQ(limits_of_arch(arch).feature_arch, arch);
    EXPECT_EQ(limits_of_arch(arch).hopper_kernels, arch == 90);
  }
  for (const int arch : {-1, 0, 75, 91}) EXPECT_THROW(limits_of_arch(arch), ValueError);
}

TEST(KernelSet, AutoChangesNothing) {
  EXPECT_EQ(with_kernel_set(90, ""), limits_of_arch(90));
  EXPECT_EQ(with_kernel_set(90, "auto"), limits_of_arch(90));
}

TEST(KernelSet, PortableKeepsTheDevicesOwnLimits) {
  DeviceLimits expected = limits_of_arch(90);
  expected.hopper_kernels = false;
  EXPECT_EQ(with_kernel_set(90, "portable"), expected);
}

TEST(KernelSet, AnArchitectureOnlyLowersLimits) {
  EXPECT_EQ(with_kernel_set(90, "portable:sm_86"),
            (DeviceLimits{90, 86, false, 132, 101376, 102400}));
  EXPECT_EQ(with_kernel_set(90, "portable:sm_120"),
            (DeviceLimits{90, 90, false, 132, 101376, 102400}));
  EXPECT_EQ(with_kernel_set(86, "portable:sm_90"), limits_of_arch(86));
}

TEST(KernelSet, AnythingElseIsRefusedByName) {
  for (const char* setting : {"hopper", "portable:", "portable:86", "portable:sm_75",
                              "portable:sm_86x", "Portable", "auto:sm_80"}) {
    const std::string message = thrown<ValueError>([&] { with_kernel_set(90, setting); });
    EXPECT_NE(message.find("(PAGEWARP_KERNELS) is '" + std::string(setting)), std::string::npos)
        << message;
  }
}

}  // namespace
}  // namespace pagewarp::test
