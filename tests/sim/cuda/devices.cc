// The driver's entry points for start-up, errors, devices and contexts.
#include <cstdio>

#include "cuda/cubin.h"
#include "cuda/export.h"
#include "cuda/state.h"
#include "machine/fault.h"

namespace pagewarp::sim {
namespace {

int shared_kilobytes_per_sm(int arch) {
  if (arch == 80) return 164;
  if (arch == 86 || arch == 89 || arch == 120) return 100;
  if (arch == 90 || arch == 100) return 228;
  fail("PAGEWARP_SIM_ARCH is ", arch, "; it must be 80, 86, 89, 90, 100 or 120");
}

void check_device(const DriverState& state, int device) {
  if (device < 0 || device >= std::ssize(state.contexts))
    fail("there is no device ", device, ", or cuInit was not called");
}

int attribute_of(const Gpu& gpu, int attribute) {
  switch (attribute) {
    case cu::kDeviceSmCount:
      return gpu.sms;
    case cu::kDeviceArchMajor:
      return gpu.arch / 10;
    case cu::kDeviceArchMinor:
      return gpu.arch % 10;
    case cu::kDeviceSharedBytesPerSm:
      return gpu.shared_bytes_per_sm;
    case cu::kDeviceSharedBytesPerBlockOptIn:
      return gpu.shared_bytes_per_block();
    default:
      fail("device attribute ", attribute, " is not modelled");
  }
}

const char* name_of(cu::Result result) {
  switch (result) {
    case cu::kSuccess:
      return "CUDA_SUCCESS";
    case kInvalidValue:
      return "CUDA_ERROR_INVALID_VALUE";
    case kOutOfMemory:
      return "CUDA_ERROR_OUT_OF_MEMORY";
    case kInvalidDevice:
      return "CUDA_ERROR_INVALID_DEVICE";
    case kInvalidImage:
      return "CUDA_ERROR_INVALID_IMAGE";
    case kInvalidContext:
      return "CUDA_ERROR_INVALID_CONTEXT";
    case kNotFound:
      return "CUDA_ERROR_NOT_FOUND";
    case kLaunchFailed:
      return "CUDA_ERROR_LAUNCH_FAILED";
    default:
      return nullptr;
  }
}

}  // namespace

PAGEWARP_SIM_EXPORT cu::Result cuInit(unsigned /*flags*/) {
  return driver_call(kInvalidValue, [](DriverState& state) {
    if (state.gpu.arch != 0) return;
    const int arch = setting("PAGEWARP_SIM_ARCH", 90, 0);
    const int devices = setting("PAGEWARP_SIM_DEVICES", 2, 0);
    state.gpu = {arch, setting("PAGEWARP_SIM_SMS", 4, 1), shared_kilobytes_per_sm(arch) << 10};
    for (int device = 0; device < devices; ++device) state.contexts.push_back({device});
  });
}

PAGEWARP_SIM_EXPORT cu::Result cuDriverGetVersion(int* version) {
  *version = kCudaMajor * 1000;
  return cu::kSuccess;
}

PAGEWARP_SIM_EXPORT cu::Result cuGetErrorName(cu::Result result, const char** name) {
  *name = name_of(result);
  return *name != nullptr ? cu::kSuccess : kInvalidValue;
}

PAGEWARP_SIM_EXPORT cu::Result cuGetErrorString(cu::Result result, const char** report) {
  *report = report_for(result);
  return *report != nullptr ? cu::kSuccess : cuGetErrorName(result, report);
}

PAGEWARP_SIM_EXPORT cu::Result cuDeviceGetCount(int* count) {
  return driver_call(kInvalidValue,
                     [&](DriverState& state) { *count = static_cast<int>(state.contexts.size()); });
}

PAGEWARP_SIM_EXPORT cu::Result cuDeviceGet(int* device, int index) {
  return driver_call(kInvalidDevice, [&](DriverState& state) {
    check_device(state, index);
    *device = index;
  });
}

PAGEWARP_SIM_EXPORT cu::Result cuDeviceGetName(char* name, int capacity, int device) {
  return driver_call(kInvalidDevice, [&](DriverState& state) {
    check_device(state, device);
    std::snprintf(name, capacity, "pagewarp simulator sm_%d", state.gpu.arch);
  });
}

PAGEWARP_SIM_EXPORT cu::Result cuDeviceGetAttribute(int* value, int attribute, int device) {
  return driver_call(kInvalidValue, [&](DriverState& state) {
    check_device(state, device);
    *value = attribute_of(state.gpu, attribute);
  });
}

PAGEWARP_SIM_EXPORT cu::Result cuDevicePrimaryCtxRetain(cu::Handle* context, int device) {
  return driver_call(kInvalidDevice, [&](DriverState& state) {
    check_device(state, device);
    *context = &state.contexts[device];
  });
}

PAGEWARP_SIM_EXPORT cu::Result cuCtxGetCurrent(cu::Handle* context) {
  *context = context_stack().empty() ? nullptr : context_stack().back();
  return cu::kSuccess;
}

PAGEWARP_SIM_EXPORT cu::Result cuCtxPushCurrent_v2(cu::Handle context) {
  if (context == nullptr) return kInvalidContext;
  context_stack().push_back(static_cast<Context*>(context));
  return cu::kSuccess;
}

PAGEWARP_SIM_EXPORT cu::Result cuCtxPopCurrent_v2(cu::Handle* context) {
  if (context_stack().empty()) return kInvalidContext;
  if (context != nullptr) *context = context_stack().back();
  context_stack().pop_back();
  return cu::kSuccess;
}

PAGEWARP_SIM_EXPORT cu::Result cuThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current_mode = 0;
  std::swap(current_mode, *mode);
  return cu::kSuccess;
}

}  // namespace pagewarp::sim
