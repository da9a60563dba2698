// The part of the CUDA driver's binary interface that pagewarp uses, so that it builds without
// CUDA's headers. tests/runtime/cuda_abi_test.cc compares all of it with cuda.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace pagewarp::cu {

using Result = int;
using Handle = void*;  ///< A context, module, function or stream.
using Address = unsigned long long;

inline constexpr Result kSuccess = 0;
inline constexpr Result kErrorStubLibrary = 34;
inline constexpr Result kErrorNoDevice = 100;

inline constexpr int kDeviceSmCount = 16;
inline constexpr int kDeviceArchMajor = 75;
inline constexpr int kDeviceArchMinor = 76;
inline constexpr int kDeviceSharedBytesPerSm = 81;
inline constexpr int kDeviceSharedBytesPerBlockOptIn = 97;

inline constexpr int kFunctionMaxDynamicSharedBytes = 8;
inline constexpr int kFunctionSharedCarveOut = 9;
inline constexpr int kCarveOutMaxShared = 100;

inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr int kLaunchClusterSize = 4;
inline constexpr int kLaunchProgrammaticSerialization = 6;

inline constexpr int kTensorMapUInt8 = 0;
inline constexpr int kTensorMapUInt16 = 1;
inline constexpr int kTensorMapNoInterleave = 0;
inline constexpr int kTensorMapSwizzle128 = 3;
inline constexpr int kTensorMapL2Promotion128 = 2;
inline constexpr int kTensorMapFillZero = 0;
inline constexpr std::size_t kTensorMapAlignment = 128;

struct LaunchAttribute {
  int id;
  alignas(
      8) std::array<int, 16> value;  ///< A union; the attributes that we set are its first ints.
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

/// The entry points, under the driver's own names.
struct Functions {
  Result (*cuInit)(unsigned flags);
  Result (*cuDriverGetVersion)(int* version);
  Result (*cuGetErrorName)(Result result, const char** name);
  Result (*cuGetErrorString)(Result result, const char** text);
  Result (*cuDeviceGetCount)(int* count);
  Result (*cuDeviceGet)(int* device, int index);
  Result (*cuDeviceGetName)(char* name, int capacity, int device);
  Result (*cuDeviceGetAttribute)(int* value, int attribute, int device);
  Result (*cuDevicePrimaryCtxRetain)(Handle* context, int device);
  Result (*cuCtxGetCurrent)(Handle* context);
  Result (*cuCtxPushCurrent_v2)(Handle context);
  Result (*cuCtxPopCurrent_v2)(Handle* context);
  Result (*cuThreadExchangeStreamCaptureMode)(int* mode);
  Result (*cuModuleLoadData)(Handle* module, const void* image);
  Result (*cuModuleGetFunction)(Handle* function, Handle module, const char* name);
  Result (*cuFuncSetAttribute)(Handle function, int attribute, int value);
  Result (*cuLaunchKernelEx)(const LaunchConfig* config, Handle function, void** parameters,
                             void** extra);
  Result (*cuTensorMapEncodeTiled)(void* map, int type, std::uint32_t rank, void* data,
                                   const std::uint64_t* sizes, const std::uint64_t* stride_bytes,
                                   const std::uint32_t* box, const std::uint32_t* element_steps,
                                   int interleave, int swizzle, int l2_promotion, int fill);
  Result (*cuMemAlloc_v2)(Address* address, std::size_t bytes);
  Result (*cuMemFree_v2)(Address address);
  Result (*cuMemcpyHtoD_v2)(Address target, const void* source, std::size_t bytes);
  Result (*cuMemcpyDtoHAsync_v2)(void* target, Address source, std::size_t bytes, Handle stream);
  Result (*cuMemsetD8Async)(Address target, unsigned char value, std::size_t bytes, Handle stream);
  Result (*cuStreamSynchronize)(Handle stream);
};

// clang-format off
/// Applies X to the name of each member of Functions.
#define PW_DRIVER_FUNCTIONS(X)                                                                 \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuGetErrorString) X(cuDeviceGetCount)    \
  X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxRetain)        \
  X(cuCtxGetCurrent) X(cuCtxPushCurrent_v2) X(cuCtxPopCurrent_v2)                              \
  X(cuThreadExchangeStreamCaptureMode) X(cuModuleLoadData) X(cuModuleGetFunction)              \
  X(cuFuncSetAttribute) X(cuLaunchKernelEx) X(cuTensorMapEncodeTiled) X(cuMemAlloc_v2)         \
  X(cuMemFree_v2) X(cuMemcpyHtoD_v2) X(cuMemcpyDtoHAsync_v2) X(cuMemsetD8Async)                \
  X(cuStreamSynchronize)
// clang-format on

}  // namespace pagewarp::cu
