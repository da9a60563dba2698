#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "pagewarp/runtime.h"
#include "runtime/compiler_fixture.h"
#include "runtime/diagnose.h"
#include "runtime/files.h"
#include "runtime/sample_kernel.h"
#include "support/thrown.h"

namespace pagewarp::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

using Compile = CompilerFixture;

std::string failure_of(const KernelSource& source) {
  return thrown<Error>([&] { fetch_cubin(source); });
}

Finding finding_on(const std::string& topic) {
  for (const Finding& finding : diagnose()) {
    if (finding.topic == topic) return finding;
  }
  return {.detail = "no finding on " + topic, .severity = Severity::kError};
}

TEST_F(Compile, KeepsTheReportOfPtxas) {
  EXPECT_THAT(fetch_cubin(sample_kernel(1)).log,
              AllOf(HasSubstr("'add_amount' for 'sm_90a'"), HasSubstr("0 bytes spill stores")));
}

TEST_F(Compile, ServesEachArchitectureOrNamesTheCompilerNeeded) {
  const std::vector<std::pair<int, CudaVersion>> oldest_compilers = {
      {80, {12, 0}},  {86, {12, 0}},  {87, {12, 0}},  {89, {12, 0}},  {90, {12, 0}},
      {100, {12, 8}}, {103, {12, 9}}, {110, {13, 0}}, {120, {12, 8}}, {121, {12, 9}}};
  for (const auto& [arch, oldest] : oldest_compilers) {
    const KernelSource source = sample_kernel(1, arch);
    if (find_nvrtc().version() >= oldest) {
      EXPECT_THAT(fetch_cubin(source).log, HasSubstr("sm_" + std::to_string(arch)));
    } else {
      EXPECT_THAT(failure_of(source), HasSubstr("Install NVRTC " + to_string(oldest)));
    }
  }
  EXPECT_THAT(failure_of(sample_kernel(1, 990)),
              AllOf(HasSubstr("cannot compile for sm_990"), HasSubstr("a newer NVRTC")));
}

TEST_F(Compile, AFailureCarriesTheEntryTheConfigAndTheFirstError) {
  KernelSource source = sample_kernel(7);
  source.text += "static_assert(kAmount == 1, \"first\" \" fault\");\n";
  source.text += "static_assert(kAmount == 2, \"second\" \" fault\");\n";
  const std::string message = failure_of(source);
  EXPECT_THAT(message, AllOf(HasSubstr("kernel add_amount"), HasSubstr("sm_90"),
                             HasSubstr(source.text), HasSubstr("add_amount.cu(9)"),
                             HasSubstr("first fault"), Not(HasSubstr("second fault"))));
  EXPECT_EQ(failure_of(source), message);
  EXPECT_EQ(cache_usage().entries, 0U);
}

TEST_F(Compile, AFailureInPtxasIsReportedToo) {
  KernelSource source = sample_kernel(1, 80);
  source.feature_arch = 90;
  EXPECT_THAT(failure_of(source), AllOf(HasSubstr("ptxas"), HasSubstr("sm_90 or higher")));
}

TEST_F(Compile, IgnoresFilesInTheWorkingDirectory) {
  const TemporaryFolder folder;
  ASSERT_TRUE(write_file_atomically(folder.path() / "device/types.h", "#error not ours\n"));
  const auto before = std::filesystem::current_path();
  std::filesystem::current_path(folder.path());
  EXPECT_NO_THROW(fetch_cubin(sample_kernel(1)));
  std::filesystem::current_path(before);
}

TEST_F(Compile, AKernelFolderReplacesEmbeddedFiles) {
  const TemporaryFolder folder;
  const ScopedVariable variable("PAGEWARP_KERNEL_DIR", folder.path());
  EXPECT_THAT(thrown<ValueError>(current_kernel_files), HasSubstr("PAGEWARP_KERNEL_DIR"));
  ASSERT_TRUE(write_file_atomically(folder.path() / "device/types.h", "#error replaced\n"));
  EXPECT_THAT(failure_of(sample_kernel(1)), HasSubstr("replaced"));
}

TEST_F(Compile, DiagnoseCompilesAKernelAndGivesRemedies) {
  for (const Finding& finding : diagnose()) {
    EXPECT_NE(finding.severity, Severity::kError) << finding.detail;
    EXPECT_EQ(finding.remedy.empty(), finding.severity == Severity::kOk) << finding.detail;
  }
  EXPECT_THAT(finding_on("compile").detail, HasSubstr("a test kernel compiled"));
}

TEST_F(Compile, DiagnoseWarnsOfACacheThatCannotBeWritten) {
  ASSERT_TRUE(write_file_atomically(cache_.path() / "file", ""));
  const ScopedVariable folder("PAGEWARP_CACHE_DIR", cache_.path() / "file" / "cache");
  const Finding finding = finding_on("cache");
  EXPECT_EQ(finding.severity, Severity::kWarning);
  EXPECT_THAT(finding.remedy, HasSubstr("PAGEWARP_CACHE_DIR"));
}

}  // namespace
}  // namespace pagewarp::test
