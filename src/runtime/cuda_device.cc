#include "runtime/cuda_device.h"

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "core/threads.h"
#include "runtime/compile.h"
#include "runtime/driver.h"
#include "runtime/program.h"
#include "runtime/setup_error.h"

namespace pagewarp {
namespace {

/// Makes a context current, and puts the thread's own back afterwards.
class ContextScope {
 public:
  ContextScope(const Driver& driver, cu::Handle context) : driver_(driver) {
    cu::Handle current = nullptr;
    driver.check(driver.cuCtxGetCurrent(&current), "find the current context");
    if (current == context) return;
    driver.check(driver.cuCtxPushCurrent_v2(context), "switch to the GPU's context");
    pushed_ = true;
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    cu::Handle popped = nullptr;
    if (pushed_) driver_.cuCtxPopCurrent_v2(&popped);
  }

 private:
  const Driver& driver_;
  bool pushed_ = false;
};

/// Lets this thread make calls that allocate, which would otherwise end a capture under way.
class RelaxedCaptureScope {
 public:
  explicit RelaxedCaptureScope(const Driver& driver) : driver_(driver) {
    driver.check(driver.cuThreadExchangeStreamCaptureMode(&other_mode_), "set the capture mode");
  }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { driver_.cuThreadExchangeStreamCaptureMode(&other_mode_); }

 private:
  const Driver& driver_;
  int other_mode_ = cu::kCaptureModeRelaxed;
};

/// A source, and its program's key if the files that it includes can change.
using KernelId = std::pair<KernelSource, std::string>;

cu::Address address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

std::string name_of(const Driver& driver, int device) {
  std::array<char, 256> name{};
  driver.check(driver.cuDeviceGetName(name.data(), name.size() - 1, device), "name the GPU");
  return name.data();
}

DeviceLimits limits_of(const Driver& driver, int device) {
  const auto attribute = [&](int which) {
    int value = 0;
    driver.check(driver.cuDeviceGetAttribute(&value, which, device), "describe the GPU");
    return value;
  };
  const int arch = (10 * attribute(cu::kDeviceArchMajor)) + attribute(cu::kDeviceArchMinor);
  return {.arch = arch,
          .feature_arch = arch,
          .hopper_kernels = arch == kHopperArch,
          .sms = attribute(cu::kDeviceSmCount),
          .shared_bytes_per_block = attribute(cu::kDeviceSharedBytesPerBlockOptIn),
          .shared_bytes_per_sm = attribute(cu::kDeviceSharedBytesPerSm)};
}

template <class Values>
std::string list_string(const Values& values, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += (i == 0 ? "" : ", ") + std::to_string(values[i]);
  return "[" + text + "]";
}

std::string describe(const TensorMapShape& shape) {
  return std::to_string(shape.element_bytes) + "-byte elements with sizes " +
         list_string(shape.sizes, shape.rank) + ", byte strides " +
         list_string(shape.stride_bytes, shape.rank - 1) + " and box " +
         list_string(shape.box, shape.rank);
}

}  // namespace

struct CudaDevice::State {
  State(const Driver& started_driver, int index);

  [[nodiscard]] ContextScope enter() const { return {driver, context}; }
  std::optional<Kernel> find(const KernelId& id);
  Kernel add(const KernelId& id, const std::string& cubin);
  [[nodiscard]] Kernel load_module(const KernelSource& source, const std::string& cubin) const;

  const Driver& driver;
  std::string name;
  DeviceLimits limits;
  cu::Handle context = nullptr;  ///< The primary one, which the CUDA runtime and PyTorch use too.
  std::mutex kernels_mutex;
  std::map<KernelId, Kernel> kernels;
};

CudaDevice::State::State(const Driver& started_driver, int index) : driver(started_driver) {
  const std::string label = "cuda:" + std::to_string(index);
  if (index < 0 || index >= driver.device_count) {
    throw ValueError("the device is " + label + "; its index must be from 0 to " +
                     std::to_string(driver.device_count - 1) +
                     ", since no more GPUs are visible (see CUDA_VISIBLE_DEVICES)");
  }
  int device = 0;
  driver.check(driver.cuDeviceGet(&device, index), "find " + label);
  name = name_of(driver, device);
  limits = limits_of(driver, device);
  if (limits.arch < kOldestArch) {
    throw SetupError(label + " (" + name + ") is sm_" + std::to_string(limits.arch),
                     "Use a GPU of sm_80 (Ampere) or later, or CPU tensors.");
  }
  const RelaxedCaptureScope relaxed(driver);
  driver.check(driver.cuDevicePrimaryCtxRetain(&context, device), "open " + label);
}

std::optional<Kernel> CudaDevice::State::find(const KernelId& id) {
  const std::lock_guard lock(kernels_mutex);
  const auto found = kernels.find(id);
  return found == kernels.end() ? std::nullopt : std::optional(found->second);
}

Kernel CudaDevice::State::add(const KernelId& id, const std::string& cubin) {
  const std::lock_guard lock(kernels_mutex);
  auto found = kernels.find(id);
  if (found == kernels.end()) found = kernels.emplace(id, load_module(id.first, cubin)).first;
  return found->second;
}

Kernel CudaDevice::State::load_module(const KernelSource& source, const std::string& cubin) const {
  const ContextScope scope = enter();
  const RelaxedCaptureScope relaxed(driver);
  const std::string what = "kernel " + source.entry;
  cu::Handle module = nullptr;
  cu::Handle function = nullptr;
  driver.check(driver.cuModuleLoadData(&module, cubin.data()), "load " + what);
  driver.check(driver.cuModuleGetFunction(&function, module, source.entry.c_str()), "find " + what);
  driver.check(
      driver.cuFuncSetAttribute(function, cu::kFunctionMaxDynamicSharedBytes, source.shared_bytes),
      "give " + what + " " + std::to_string(source.shared_bytes) + " bytes of shared memory");
  // With one carve-out for every kernel, an SM need not drain to change it between two of them.
  driver.check(
      driver.cuFuncSetAttribute(function, cu::kFunctionSharedCarveOut, cu::kCarveOutMaxShared),
      "set the shared-memory carve-out of " + what);
  return {.function = function,
          .threads = source.threads,
          .shared_bytes = source.shared_bytes,
          .dependent_launch = source.feature_arch >= kHopperArch,
          .cluster = source.cluster};
}

CudaDevice& CudaDevice::get(int index) {
  const Driver& driver = Driver::get();
  static std::mutex mutex;
  static auto* const devices = new std::map<int, CudaDevice>;  // They outlive every caller.
  const std::lock_guard lock(mutex);
  auto found = devices->find(index);
  if (found == devices->end()) {
    found = devices->emplace(index, CudaDevice(new State(driver, index))).first;
  }
  return found->second;
}

const DeviceLimits& CudaDevice::limits() const { return state_->limits; }

const std::string& CudaDevice::name() const { return state_->name; }

std::vector<Kernel> CudaDevice::load(std::span<const KernelSource> sources) {
  struct Missing {
    std::size_t position;
    KernelId id;
    std::string cubin;
  };
  const auto files = current_kernel_files();
  std::vector<Kernel> kernels(sources.size());
  std::vector<Missing> missing;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    KernelId id(sources[i], files->from_folder ? make_program(sources[i], files).key : "");
    if (const auto kernel = state_->find(id)) {
      kernels[i] = *kernel;
    } else {
      missing.push_back({.position = i, .id = std::move(id)});
    }
  }
  if (missing.empty()) return kernels;

  parallel_for(std::ssize(missing), [&](std::int64_t i) {
    missing[i].cubin = fetch_cubin(make_program(missing[i].id.first, files)).cubin;
  });
  for (const Missing& item : missing) kernels[item.position] = state_->add(item.id, item.cubin);
  return kernels;
}

void CudaDevice::launch(const Kernel& kernel, int blocks, const void* args, Stream stream) {
  if (blocks == 0) return;
  std::array<cu::LaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (kernel.dependent_launch) {
    attributes[count++] = {.id = cu::kLaunchProgrammaticSerialization, .value = {1}};
  }
  if (kernel.cluster > 1) {
    attributes[count++] = {.id = cu::kLaunchClusterSize, .value = {kernel.cluster, 1, 1}};
  }
  const cu::LaunchConfig config{.grid = {static_cast<unsigned>(blocks), 1, 1},
                                .block = {static_cast<unsigned>(kernel.threads), 1, 1},
                                .shared_bytes = static_cast<unsigned>(kernel.shared_bytes),
                                .stream = stream,
                                .attributes = attributes.data(),
                                .attribute_count = count};
  void* parameter = const_cast<void*>(args);
  const Driver& driver = state_->driver;
  const ContextScope scope = state_->enter();
  driver.check(driver.cuLaunchKernelEx(&config, kernel.function, &parameter, nullptr),
               "launch a kernel");
}

TensorMap CudaDevice::tensor_map(const TensorMapShape& shape) {
  if (shape.rank < 1 || shape.rank > std::ssize(shape.sizes) ||
      (shape.element_bytes != 1 && shape.element_bytes != 2)) {
    throw ValueError("tensor_map: the rank is " + std::to_string(shape.rank) +
                     " and elements have " + std::to_string(shape.element_bytes) +
                     " bytes; they must be 1 to 5, and 1 or 2");
  }
  static constexpr std::array<std::uint32_t, 5> kEveryElement = {1, 1, 1, 1, 1};
  alignas(cu::kTensorMapAlignment) TensorMap map{};
  const Driver& driver = state_->driver;
  const ContextScope scope = state_->enter();
  const cu::Result result = driver.cuTensorMapEncodeTiled(
      &map, shape.element_bytes == 1 ? cu::kTensorMapUInt8 : cu::kTensorMapUInt16, shape.rank,
      const_cast<void*>(shape.data), shape.sizes.data(), shape.stride_bytes.data(),
      shape.box.data(), kEveryElement.data(), cu::kTensorMapNoInterleave, cu::kTensorMapSwizzle128,
      cu::kTensorMapL2Promotion128, cu::kTensorMapFillZero);
  if (result != cu::kSuccess) driver.fail(result, "make a tensor map of " + describe(shape));
  return map;
}

void CudaDevice::read(void* host, const void* device, std::size_t bytes, Stream stream) {
  const Driver& driver = state_->driver;
  const ContextScope scope = state_->enter();
  driver.check(driver.cuMemcpyDtoHAsync_v2(host, address_of(device), bytes, stream),
               "read device memory");
  driver.check(driver.cuStreamSynchronize(stream), "finish the stream's work");
}

void CudaDevice::zero(void* device, std::size_t bytes, Stream stream) {
  const Driver& driver = state_->driver;
  const ContextScope scope = state_->enter();
  driver.check(driver.cuMemsetD8Async(address_of(device), 0, bytes, stream), "zero device memory");
}

void CudaDevice::write(void* device, const void* host, std::size_t bytes) {
  const Driver& driver = state_->driver;
  const ContextScope scope = state_->enter();
  driver.check(driver.cuMemcpyHtoD_v2(address_of(device), host, bytes), "write device memory");
  // The copy returns once the bytes are staged, which may be before they have arrived.
  driver.check(driver.cuStreamSynchronize(nullptr), "finish the stream's work");
}

std::shared_ptr<void> CudaDevice::allocate(std::size_t bytes) {
  const Driver& driver = state_->driver;
  const ContextScope scope = state_->enter();
  cu::Address address = 0;
  driver.check(driver.cuMemAlloc_v2(&address, bytes),
               "allocate " + std::to_string(bytes) + " bytes");
  // A deleter has nobody to report to, and freeing fails only in a context that is already lost.
  const auto release = [&driver, context = state_->context](void* memory) {
    cu::Handle popped = nullptr;
    if (driver.cuCtxPushCurrent_v2(context) != cu::kSuccess) return;
    driver.cuMemFree_v2(address_of(memory));
    driver.cuCtxPopCurrent_v2(&popped);
  };
  return {reinterpret_cast<void*>(address), release};
}

}  // namespace pagewarp
