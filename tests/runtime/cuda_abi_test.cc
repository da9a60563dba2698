// Compares our declarations with NVIDIA's headers. It passes by compiling.
#include <cuda.h>
#include <nvrtc.h>

#include <cstddef>
#include <type_traits>

#include "device/types.h"
#include "runtime/driver_types.h"
#include "runtime/nvrtc.h"

namespace pagewarp::cu {
namespace {

/// Whether a value of our type can stand for one of theirs. Our void* stands for any pointer.
template <class Ours, class Theirs>
constexpr bool same_value() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    using Target = std::remove_cv_t<std::remove_pointer_t<Ours>>;
    if constexpr (std::is_void_v<Target>) {
      return true;
    } else {
      return same_value<Target, std::remove_cv_t<std::remove_pointer_t<Theirs>>>();
    }
  } else if constexpr (std::is_enum_v<Theirs>) {
    return std::is_same_v<Ours, int> && sizeof(Theirs) == sizeof(int);
  } else {
    return std::is_same_v<Ours, Theirs> ||
           (std::is_same_v<Ours, LaunchConfig> && std::is_same_v<Theirs, CUlaunchConfig>);
  }
}

template <class Ours, class Theirs>
constexpr bool kSameCall = false;

template <class OurResult, class... Ours, class TheirResult, class... Theirs>
constexpr bool kSameCall<OurResult (*)(Ours...), TheirResult (*)(Theirs...)> =
    same_value<OurResult, TheirResult>() && (same_value<Ours, Theirs>() && ...);

static_assert(!kSameCall<int (*)(int), CUresult (*)(std::size_t)>);
static_assert(!kSameCall<int (*)(int*), CUresult (*)(CUcontext*)>);

#define PW_COMPARE_DRIVER(name) \
  static_assert(kSameCall<decltype(Functions::name), decltype(&::name)>);
#define PW_COMPARE_NVRTC(name) \
  static_assert(kSameCall<decltype(NvrtcFunctions::name), decltype(&::name)>);
PW_DRIVER_FUNCTIONS(PW_COMPARE_DRIVER)
PW_NVRTC_FUNCTIONS(PW_COMPARE_NVRTC)

// The lists leave no member unbound.
#define PW_NAME(name) #name,
static_assert(std::array{PW_DRIVER_FUNCTIONS(PW_NAME)}.size() == sizeof(Functions) / sizeof(void*));
static_assert(std::array{PW_NVRTC_FUNCTIONS(PW_NAME)}.size() ==
              sizeof(NvrtcFunctions) / sizeof(void*));

static_assert(kSuccess == CUDA_SUCCESS);
static_assert(kErrorStubLibrary == CUDA_ERROR_STUB_LIBRARY);
static_assert(kErrorNoDevice == CUDA_ERROR_NO_DEVICE);
static_assert(kDeviceSmCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(kDeviceArchMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kDeviceArchMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kDeviceSharedBytesPerSm == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
static_assert(kDeviceSharedBytesPerBlockOptIn ==
              CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
static_assert(kFunctionMaxDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(kFunctionSharedCarveOut == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT);
static_assert(kCarveOutMaxShared == CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
static_assert(kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kLaunchClusterSize == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
static_assert(kLaunchProgrammaticSerialization ==
              CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(kTensorMapUInt8 == CU_TENSOR_MAP_DATA_TYPE_UINT8);
static_assert(kTensorMapUInt16 == CU_TENSOR_MAP_DATA_TYPE_UINT16);
static_assert(kTensorMapNoInterleave == CU_TENSOR_MAP_INTERLEAVE_NONE);
static_assert(kTensorMapSwizzle128 == CU_TENSOR_MAP_SWIZZLE_128B);
static_assert(kTensorMapL2Promotion128 == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
static_assert(kTensorMapFillZero == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
static_assert(kTensorMapAlignment >= alignof(CUtensorMap));
static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
static_assert(kNvrtcInvalidOption == NVRTC_ERROR_INVALID_OPTION);

static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(alignof(LaunchAttribute) == alignof(CUlaunchAttribute));
static_assert(offsetof(LaunchAttribute, id) == offsetof(CUlaunchAttribute, id));
static_assert(offsetof(LaunchAttribute, value) ==
              offsetof(CUlaunchAttribute, value.programmaticStreamSerializationAllowed));
static_assert(offsetof(LaunchAttribute, value) == offsetof(CUlaunchAttribute, value.clusterDim.x));

static_assert(sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(offsetof(LaunchConfig, grid) == offsetof(CUlaunchConfig, gridDimX));
static_assert(offsetof(LaunchConfig, block) == offsetof(CUlaunchConfig, blockDimX));
static_assert(offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs));
static_assert(offsetof(LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs));

}  // namespace
}  // namespace pagewarp::cu
