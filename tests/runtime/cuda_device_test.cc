// ctest runs these on the simulator. Run directly, they use the machine's own GPUs.
#include "runtime/cuda_device.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <latch>
#include <thread>

#include "core/environment.h"
#include "pagewarp/runtime.h"
#include "runtime/compiler_fixture.h"
#include "runtime/diagnose.h"
#include "runtime/driver.h"
#include "runtime/files.h"
#include "runtime/sample_kernel.h"
#include "support/thrown.h"

namespace pagewarp::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

bool simulated() { return Driver::get().version.major == 99; }

/// The simulator takes any handle for a stream. On a GPU, handle 2 is the thread's own stream.
Stream stream_for(int thread) {
  const std::uintptr_t handle = simulated() ? 0x1000 + thread : 2;
  return reinterpret_cast<Stream>(handle);
}

cu::Handle current_context() {
  cu::Handle context = nullptr;
  Driver::get().check(Driver::get().cuCtxGetCurrent(&context), "find the context");
  return context;
}

Kernel load_one(CudaDevice& device, const KernelSource& source) {
  return device.load({&source, 1}).front();
}

/// What `launches` launches of the sample kernel leave in memory that started as zeros.
std::vector<int> run_on_zeros(CudaDevice& device, const Kernel& kernel, int launches,
                              Stream stream = nullptr) {
  constexpr int kBlocks = 3;
  std::vector<int> values(std::size_t{kBlocks} * kSampleThreads, -1);
  const std::size_t bytes = values.size() * sizeof(int);
  const auto memory = device.allocate(bytes);
  void* const args = memory.get();
  device.write(memory.get(), values.data(), bytes);
  device.zero(memory.get(), bytes, stream);
  for (int i = 0; i < launches; ++i) {
    device.launch(kernel, kBlocks, static_cast<const void*>(&args), stream);
  }
  device.read(values.data(), memory.get(), bytes, stream);
  return values;
}

class Gpu : public CompilerFixture {
 protected:
  void SetUp() override {
    try {
      Driver::get();
    } catch (const NoGpuError& error) {
      if (!environment("PAGEWARP_DRIVER_LIBRARY").empty()) throw;
      GTEST_SKIP() << error.what();
    }
    CompilerFixture::SetUp();
  }

  static CudaDevice& device() { return CudaDevice::get(0); }
  static KernelSource adding(int amount) { return sample_kernel(amount, device().limits().arch); }
};

TEST_F(Gpu, ItsSharedMemoryIsThatOfItsArchitecture) {
  DeviceLimits expected = limits_of_arch(device().limits().arch);
  expected.sms = device().limits().sms;
  EXPECT_EQ(device().limits(), expected);
}

TEST_F(Gpu, LoadsKernelsInOrderAndOnlyOnce) {
  const std::vector<KernelSource> sources = {adding(10), adding(20), adding(10)};
  const std::vector<Kernel> kernels = device().load(sources);
  EXPECT_THAT(run_on_zeros(device(), kernels[0], 1), Each(10));
  EXPECT_THAT(run_on_zeros(device(), kernels[1], 2), Each(40));
  EXPECT_EQ(kernels[2].function, kernels[0].function);
  EXPECT_EQ(kernels[0].dependent_launch, device().limits().arch >= 90);

  clear_cache();
  EXPECT_EQ(load_one(device(), sources[1]).function, kernels[1].function);
  EXPECT_EQ(cache_usage().entries, 0U);
}

TEST_F(Gpu, AKernelWithAmperesInstructionsDoesNotOverlap) {
  KernelSource source = adding(3);
  source.feature_arch = 80;
  const Kernel kernel = load_one(device(), source);
  EXPECT_FALSE(kernel.dependent_launch);
  EXPECT_THAT(run_on_zeros(device(), kernel, 5), Each(15));
}

TEST_F(Gpu, GrantsAllTheSharedMemoryAndNoMore) {
  KernelSource source = adding(4);
  source.shared_bytes = device().limits().shared_bytes_per_block;
  EXPECT_THAT(run_on_zeros(device(), load_one(device(), source), 1), Each(4));
  source.shared_bytes += 1024;
  EXPECT_THAT(thrown<Error>([&] { load_one(device(), source); }),
              AllOf(HasSubstr("add_amount"), HasSubstr(std::to_string(source.shared_bytes))));
}

TEST_F(Gpu, RereadsTheKernelFolderAtEachLoad) {
  const TemporaryFolder folder;
  const ScopedVariable variable("PAGEWARP_KERNEL_DIR", folder.path());
  KernelSource source = adding(0);
  source.text.replace(source.text.find("= 0;"), 4, "=\n#include \"device/amount.h\"\n;");
  for (const int amount : {5, 6}) {
    ASSERT_TRUE(
        write_file_atomically(folder.path() / "device/amount.h", std::to_string(amount) + "\n"));
    EXPECT_THAT(run_on_zeros(device(), load_one(device(), source), 1), Each(amount));
  }
}

TEST_F(Gpu, ServesManyThreadsAndStreams) {
  constexpr int kThreads = 8;
  constexpr int kLaunches = 50;
  std::latch start(kThreads);
  const auto work = [&](int thread) {
    start.arrive_and_wait();
    CudaDevice& own = CudaDevice::get(thread / 2 % Driver::get().device_count);
    const int amount = 100 + (thread % 2);
    const Kernel kernel = load_one(own, sample_kernel(amount, own.limits().arch));
    EXPECT_THAT(run_on_zeros(own, kernel, kLaunches, stream_for(thread)), Each(amount * kLaunches));
    EXPECT_EQ(current_context(), nullptr);
  };
  std::vector<std::jthread> threads(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) threads[thread] = std::jthread(work, thread);
}

TEST_F(Gpu, ACallOnDeviceOneLeavesDeviceZeroCurrent) {
  const Driver& driver = Driver::get();
  if (driver.device_count < 2) GTEST_SKIP() << "it needs two GPUs";
  cu::Handle first = nullptr;
  driver.check(driver.cuDevicePrimaryCtxRetain(&first, 0), "open device 0");
  driver.check(driver.cuCtxPushCurrent_v2(first), "select device 0");

  CudaDevice& second = CudaDevice::get(1);
  Kernel kernel = load_one(second, sample_kernel(7, second.limits().arch));
  EXPECT_THAT(run_on_zeros(second, kernel, 1), Each(7));
  EXPECT_EQ(current_context(), first);

  kernel.threads = 4096;
  EXPECT_THROW(run_on_zeros(second, kernel, 1), Error);
  EXPECT_EQ(current_context(), first);
  driver.check(driver.cuCtxPopCurrent_v2(&first), "leave device 0");
}

TEST_F(Gpu, LoadingPutsTheCaptureModeBack) {
  load_one(device(), adding(8));
  int mode = 0;
  Driver::get().check(Driver::get().cuThreadExchangeStreamCaptureMode(&mode), "read the mode");
  EXPECT_EQ(mode, 0);
}

TEST_F(Gpu, AnIndexWithNoGpuIsRefused) {
  for (const int index : {-1, Driver::get().device_count}) {
    EXPECT_THAT(thrown<ValueError>([&] { CudaDevice::get(index); }),
                HasSubstr("cuda:" + std::to_string(index)));
  }
}

TEST_F(Gpu, ARefusedTensorMapIsDescribed) {
  if (device().limits().arch < 90) GTEST_SKIP() << "it needs TMA";
  const auto memory = device().allocate(4096);
  TensorMapShape shape{.data = memory.get(),
                       .element_bytes = 2,
                       .rank = 2,
                       .sizes = {64, 16},
                       .stride_bytes = {128},
                       .box = {64, 8}};
  EXPECT_THAT(device().tensor_map(shape).opaque, testing::Contains(testing::Ne(0U)));
  shape.stride_bytes = {130};
  EXPECT_THAT(thrown<Error>([&] { return device().tensor_map(shape); }),
              HasSubstr("sizes [64, 16], byte strides [130] and box [64, 8]"));
}

TEST_F(Gpu, DiagnoseRunsAKernelOnEach) {
  int runs = 0;
  for (const Finding& finding : diagnose()) {
    EXPECT_EQ(finding.severity, Severity::kOk) << finding.detail;
    if (finding.topic == "run") ++runs;
  }
  EXPECT_EQ(runs, Driver::get().device_count);
}

}  // namespace
}  // namespace pagewarp::test
