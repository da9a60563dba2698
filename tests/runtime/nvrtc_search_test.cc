#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "runtime/cuda_version.h"
#include "runtime/fetcher_process.h"
#include "support/scoped_variable.h"

namespace pagewarp::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

std::string stub_folder(int major) { return PW_STUB_ROOT "/" + std::to_string(major) + "/lib"; }
std::string stub(int major) { return stub_folder(major) + "/libnvrtc.so." + std::to_string(major); }

auto compiled_by(int major) {
  return AllOf(StartsWith("compiled"), HasSubstr("stub-" + std::to_string(major)));
}

auto cached_from(int major) {
  return AllOf(StartsWith("cached"), HasSubstr("stub-" + std::to_string(major)));
}

class NvrtcSearch : public testing::Test {
 protected:
  /// With both real major versions on offer, the older one first.
  static std::string fetch_with_driver(int major) {
    const ScopedVariable driver("PAGEWARP_DRIVER_LIBRARY", stub(major));
    return fetch();
  }

  static std::string fetch_with_compiler(const std::string& library) {
    const ScopedVariable compiler("PAGEWARP_NVRTC_LIBRARY", library);
    return fetch();
  }

  static std::string fetch() { return FetcherProcess({stub_folder(12), stub_folder(13)}).output(); }

  TemporaryFolder cache_;
  ScopedVariable cache_variable_{"PAGEWARP_CACHE_DIR", cache_.path()};
  ScopedVariable no_driver_{"PAGEWARP_DRIVER_LIBRARY", cache_.path() / "missing.so"};
  ScopedVariable no_choice_{"PAGEWARP_NVRTC_LIBRARY", ""};
};

TEST_F(NvrtcSearch, TakesTheNewestWithoutADriver) { EXPECT_THAT(fetch(), compiled_by(13)); }

TEST_F(NvrtcSearch, AnOldDriverTakesNeitherANewCompilerNorItsEntries) {
  EXPECT_THAT(fetch_with_driver(13), compiled_by(13));
  EXPECT_THAT(fetch_with_driver(12), compiled_by(12));
  EXPECT_THAT(fetch_with_driver(12), cached_from(12));
  EXPECT_THAT(fetch_with_driver(13), cached_from(13));
}

TEST_F(NvrtcSearch, ANewDriverTakesTheEntriesOfAnOldCompiler) {
  EXPECT_THAT(fetch_with_driver(12), compiled_by(12));
  EXPECT_THAT(fetch_with_driver(13), cached_from(12));
}

TEST_F(NvrtcSearch, LooksInCudaHomeAfterTheAddedFolders) {
  const ScopedVariable home("CUDA_HOME", PW_STUB_ROOT "/13");
  EXPECT_THAT(FetcherProcess({stub_folder(12)}).output(), compiled_by(13));
}

TEST_F(NvrtcSearch, AChosenCompilerTakesOnlyItsOwnEntries) {
  EXPECT_THAT(fetch(), compiled_by(13));
  EXPECT_THAT(fetch_with_compiler(stub(12)), compiled_by(12));
  EXPECT_THAT(fetch_with_compiler(stub(12)), cached_from(12));
}

TEST_F(NvrtcSearch, AChosenCompilerThatIsMissingIsNotReplaced) {
  EXPECT_THAT(
      fetch_with_compiler(cache_.path() / "absent.so"),
      AllOf(StartsWith("error"), HasSubstr("absent.so"), HasSubstr("PAGEWARP_NVRTC_LIBRARY")));
}

TEST(CudaVersions, SimulatedAndRealOnesNeverMix) {
  EXPECT_TRUE(driver_runs(99, 99));
  EXPECT_FALSE(driver_runs(99, 13));
  EXPECT_FALSE(driver_runs(13, 99));
}

}  // namespace
}  // namespace pagewarp::test
