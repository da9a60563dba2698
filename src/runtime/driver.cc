#include "runtime/driver.h"

#include "core/environment.h"
#include "runtime/setup_error.h"
#include "runtime/shared_library.h"

namespace pagewarp {
namespace {

constexpr const char* kInstallDriver =
    "To use a GPU, install NVIDIA's driver 525 or later, and give a container access to it; CPU "
    "tensors work without one.";

SharedLibrary open_driver() {
  const std::string chosen = environment("PAGEWARP_DRIVER_LIBRARY");
  try {
    return SharedLibrary(chosen.empty() ? "libcuda.so.1" : chosen);
  } catch (const Error& error) {
    throw NoGpuError(std::string("no GPU: the CUDA driver was not found (") + error.what() + ")",
                     chosen.empty() ? kInstallDriver : "Correct or unset PAGEWARP_DRIVER_LIBRARY.");
  }
}

/// Version 0.0 if the library will not say, as the toolkit's stub for linking does not.
CudaVersion version_of(const SharedLibrary& library) {
  decltype(cu::Functions::cuDriverGetVersion) get_version = nullptr;
  library.bind(get_version, "cuDriverGetVersion");
  int number = 0;
  if (get_version(&number) != cu::kSuccess) return {};
  return {number / 1000, number % 1000 / 10};
}

Driver bind_driver(const SharedLibrary& library) {
  Driver driver{};
  driver.path = library.path();
  try {
    driver.version = version_of(library);
#define PW_BIND(name) library.bind(driver.name, #name);
    PW_DRIVER_FUNCTIONS(PW_BIND)
#undef PW_BIND
  } catch (const Error& error) {
    throw SetupError(std::string("the CUDA driver does not support CUDA 12: ") + error.what(),
                     kInstallDriver);
  }
  return driver;
}

Driver start_driver() {
  Driver driver = bind_driver(open_driver());
  const cu::Result result = driver.cuInit(0);
  if (result == cu::kErrorStubLibrary) {
    throw NoGpuError("no GPU: " + driver.path + " is a stub, not a driver", kInstallDriver);
  }
  if (result != cu::kSuccess && result != cu::kErrorNoDevice) {
    throw SetupError("the CUDA driver did not start: " + driver.describe(result),
                     "Check that nvidia-smi works, and that this process was not forked from one "
                     "that had used CUDA.");
  }
  if (result == cu::kSuccess) {
    driver.check(driver.cuDeviceGetCount(&driver.device_count), "count the GPUs");
  }
  if (driver.device_count == 0) {
    throw NoGpuError("no GPU is visible to the CUDA driver",
                     "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists a GPU.");
  }
  return driver;
}

}  // namespace

const Driver& Driver::get() {
  // Never destroyed, because other threads may launch kernels while the process exits.
  static const Driver* const driver = new Driver(start_driver());
  return *driver;
}

std::string Driver::describe(cu::Result result) const {
  const char* name = nullptr;
  const char* text = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &text);
  const std::string label = name != nullptr ? name : "error " + std::to_string(result);
  return text != nullptr ? label + ": " + text : label;
}

void Driver::fail(cu::Result result, std::string_view action) const {
  throw Error("CUDA failed to " + std::string(action) + ": " + describe(result));
}

std::optional<CudaVersion> installed_driver_version() {
  try {
    const CudaVersion version = version_of(open_driver());
    return version.major >= kOldestCudaMajor ? std::optional(version) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace pagewarp
