// The rules of the simulated driver and compiler, met through the library's runtime.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <future>
#include <set>
#include <string>
#include <vector>

#include "sim/tests/outcomes.h"
#include "support/scoped_variable.h"
#include "support/thrown.h"

namespace pagewarp::test {
namespace {

using enum Mistake;
using testing::ContainsRegex;
using testing::HasSubstr;

/// A stream on which nothing has run. The simulator only compares handles.
Stream new_stream() {
  static std::array<char, 16> handles;
  static int used = 0;
  return &handles.at(used++);
}

TEST(DependentLaunch, MustWaitBeforeTouchingMemory) {
  EXPECT_THAT(reverse_outcome(kLateWaitForPrevious, load(reverse_source()), new_stream()),
              ContainsRegex("copy_async at .*: global access before wait_for_previous_kernel$"));
}

TEST(DependentLaunch, MayOverlapAKernelThatHasWaitedButMustWaitInTheEnd) {
  const Kernel kernel = load(reverse_source());
  Stream stream = new_stream();
  ASSERT_EQ(reverse_outcome(kNone, kernel, stream), kRight);
  EXPECT_EQ(reverse_outcome(kLateWaitForPrevious, kernel, stream), kRight);
  EXPECT_THAT(reverse_outcome(kNoWaitForPrevious, kernel, stream),
              HasSubstr("no thread of a dependent launch called wait_for_previous_kernel"));
}

TEST(DependentLaunch, MayNotReadWhatAnOverlappedKernelWrites) {
  const Kernel kernel = load(reverse_source());
  for (const bool another_between : {false, true}) {
    Stream stream = new_stream();
    const DeviceWords in(device(), reversed_words());
    const DeviceWords middle(device(), Words(kReverseWords));
    const MistakeArgs args{.mistake = kNone, .in = in.data(), .out = middle.data()};
    device().launch(kernel, kBlocks, &args, stream);
    if (another_between) {
      ASSERT_EQ(reverse_outcome(kLateWaitForPrevious, kernel, stream), kRight);
    }
    EXPECT_THAT(outcome(kernel, {.mistake = kLateWaitForPrevious, .in = middle.data()},
                        reversed_words(), stream),
                HasSubstr("memory that the previous kernel wrote"));
  }
}

TEST(DependentLaunch, IsNotCheckedInAnOrdinaryLaunch) {
  Kernel kernel = load(reverse_source());
  kernel.dependent_launch = false;
  EXPECT_EQ(reverse_outcome(kNoWaitForPrevious, kernel, new_stream()), kRight);
}

TEST(Driver, RefusesInstructionsThatTheFeatureArchLacks) {
  KernelSource source = pipeline_source();
  source.feature_arch = 86;
  EXPECT_THAT(pipeline_outcome(kNone, load(source)),
              HasSubstr("sm_86 does not have this instruction"));
}

TEST(Driver, EnforcesLaunchLimits) {
  Kernel kernel = load(reverse_source());
  kernel.threads += 32;
  EXPECT_THAT(reverse_outcome(kNone, kernel), HasSubstr("160 threads; it may have 1 to 128"));

  kernel = load(reverse_source());
  kernel.shared_bytes += 16;
  EXPECT_THAT(reverse_outcome(kNone, kernel), HasSubstr("4112 bytes of shared memory"));

  KernelSource source = reverse_source();
  source.shared_bytes = 232448;
  EXPECT_EQ(reverse_outcome(kNone, load(source)), kRight);
  ++source.shared_bytes;
  EXPECT_THAT(thrown<Error>([&] { load(source); }), HasSubstr("at most 232448 bytes"));
}

TEST(Driver, ReportsMemoryThatIsNotTheDevices) {
  const Kernel kernel = load(reverse_source());
  const Words host(kReverseWords);
  EXPECT_THAT(outcome(kernel, {.in = host.data()}, host), HasSubstr("out of bounds"));
  const DeviceWords other(CudaDevice::get(1), host);
  EXPECT_THAT(outcome(kernel, {.in = other.data()}, host),
              HasSubstr("is on device 1, and the kernel runs on device 0"));
}

TEST(Driver, EnforcesTheRulesOfTensorMaps) {
  const DeviceWords array(device(), Words(kTileBytes));
  const auto refusal = [&](auto change) {
    TensorMapShape shape = tiles_at(array.data());
    change(shape);
    return thrown<Error>([&] { static_cast<void>(device().tensor_map(shape)); });
  };
  EXPECT_THAT(refusal([](auto&) {}), HasSubstr("nothing was thrown"));
  EXPECT_THAT(refusal([&](auto& shape) { shape.data = array.data() + 2; }),
              HasSubstr("at a multiple of 16"));
  EXPECT_THAT(refusal([](auto& shape) { shape.sizes[2] = 0; }), HasSubstr("axis 2 has size 0"));
  EXPECT_THAT(refusal([](auto& shape) { shape.stride_bytes[0] = 136; }),
              HasSubstr("stride of 136 bytes"));
  EXPECT_THAT(refusal([](auto& shape) { shape.box[1] = 257; }), HasSubstr("must have 1 to 256"));
  EXPECT_THAT(refusal([](auto& shape) { shape.box[0] = 60; }), HasSubstr("120 bytes"));
  EXPECT_THAT(refusal([](auto& shape) { shape.box[0] = 128; }),
              HasSubstr("more than the swizzle span"));
}

TEST(Driver, TakesLaunchesFromSeveralThreads) {
  std::vector<std::future<std::string>> outcomes;
  outcomes.reserve(8);
  for (int i = 0; i < 8; ++i) {
    outcomes.push_back(std::async(
        std::launch::async, [i] { return pipeline_outcome(i % 2 == 0 ? kNone : kExtraArrival); }));
  }
  for (int i = 0; i < 8; ++i)
    EXPECT_THAT(outcomes[i].get(), HasSubstr(i % 2 == 0 ? kRight : "one arrival too many"));
}

TEST(Driver, RepeatsTheOrderOfASeed) {
  // The report names the first block and thread to run into the mistake.
  const auto reports = [] {
    std::vector<std::string> texts;
    for (int seed = 100; seed < 108; ++seed) {
      const ScopedVariable variable("PAGEWARP_SIM_SEED", std::to_string(seed));
      texts.push_back(reverse_outcome(kSharedMisaligned));
    }
    return texts;
  };
  const std::vector<std::string> first = reports();
  EXPECT_EQ(reports(), first);
  EXPECT_GT(std::set(first.begin(), first.end()).size(), 4);

  const ScopedVariable variable("PAGEWARP_SIM_SEED", "soon");
  EXPECT_THAT(reverse_outcome(kNone), HasSubstr("PAGEWARP_SIM_SEED is 'soon'"));
}

TEST(Compiler, GivesTheFirstError) {
  const KernelSource source{"broken", "int value =\n  no_such_name;", 90, 90, 32, 0};
  EXPECT_THAT(thrown<Error>([&] { load(source); }),
              ContainsRegex("\nbroken.cu:2:[0-9]+: error: .*no_such_name"));
}

}  // namespace
}  // namespace pagewarp::test
