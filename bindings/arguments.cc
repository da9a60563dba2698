#include "arguments.h"

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace pagewarp::bindings {
namespace {

struct DTypeCode {
  DType dtype;
  DLDataTypeCode code;
  int bits;
};

// The common types come first.
constexpr std::array<DTypeCode, 15> kDTypeCodes = {{
    {DType::kBFloat16, kDLBfloat, 16},
    {DType::kFloat16, kDLFloat, 16},
    {DType::kInt32, kDLInt, 32},
    {DType::kFloat32, kDLFloat, 32},
    {DType::kFloat8E4M3, kDLFloat8_e4m3fn, 8},
    {DType::kFloat8E5M2, kDLFloat8_e5m2, 8},
    {DType::kUInt8, kDLUInt, 8},
    {DType::kBool, kDLBool, 8},
    {DType::kInt8, kDLInt, 8},
    {DType::kInt16, kDLInt, 16},
    {DType::kInt64, kDLInt, 64},
    {DType::kUInt16, kDLUInt, 16},
    {DType::kUInt32, kDLUInt, 32},
    {DType::kUInt64, kDLUInt, 64},
    {DType::kFloat64, kDLFloat, 64},
}};

DType dtype_of(const Checker& check, const char* name, DLDataType type) {
  for (const DTypeCode& known : kDTypeCodes) {
    if (known.code == type.code && known.bits == type.bits && type.lanes == 1) return known.dtype;
  }
  check.fail_type(std::string(name) + " has a dtype that no operation takes (DLPack code " +
                  std::to_string(type.code) + ", " + std::to_string(type.bits) + " bits)");
}

const char* kind_of(ffi::AnyView value) {
  switch (value.type_index()) {
    case kTVMFFINone:
      return "None";
    case kTVMFFIBool:
      return "a bool";
    case kTVMFFIInt:
      return "an int";
    case kTVMFFIBigInt:
      return "an int beyond 64 bits";
    case kTVMFFIFloat:
      return "a float";
    case kTVMFFIRawStr:
    case kTVMFFISmallStr:
    case kTVMFFIStr:
      return "a str";
    case kTVMFFIArray:
      return "a list or tuple";
    case kTVMFFITensor:
    case kTVMFFIDLTensorPtr:
      return "a tensor";
    default:
      return "an object of another type";
  }
}

}  // namespace

ffi::AnyView Arguments::next(const char* name) {
  if (at_end()) check_.fail_type(std::string(name) + " is missing");
  return packed_[position_++];
}

bool Arguments::next_is(int type_index) const {
  return !at_end() && packed_[position_].type_index() == type_index;
}

bool Arguments::next_is_tensor() const {
  return next_is(kTVMFFITensor) || next_is(kTVMFFIDLTensorPtr);
}

bool Arguments::next_is_integer() const { return next_is(kTVMFFIInt) || next_is(kTVMFFIBigInt); }

bool Arguments::skip_none() {
  const bool none = next_is(kTVMFFINone);
  if (none) ++position_;
  return none;
}

void Arguments::fail_kind(const char* name, ffi::AnyView value, const char* wanted) const {
  check_.fail_type(std::string(name) + " is " + kind_of(value) + "; it must be " + wanted);
}

Device Arguments::device_of(const char* name, DLDevice device) const {
  if (device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged) {
    return Device::cuda(device.device_id);
  }
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu();
  check_.fail(std::string(name) + " is on a device of DLPack type " +
              std::to_string(device.device_type) + "; it must be on the CPU or a CUDA device");
}

TensorView Arguments::tensor(const char* name) {
  const ffi::AnyView value = next(name);
  const DLTensor* source = value.try_cast<DLTensor*>().value_or(nullptr);
  if (source == nullptr) fail_kind(name, value, "a tensor");
  if (source->ndim > TensorView::kMaxRank) {
    check_.fail(std::string(name) + " has " + std::to_string(source->ndim) +
                " axes; no operation takes more than " + std::to_string(TensorView::kMaxRank));
  }
  TensorView view;
  view.data = static_cast<std::byte*>(source->data) + source->byte_offset;
  view.dtype = dtype_of(check_, name, source->dtype);
  view.device = device_of(name, source->device);
  view.rank = source->ndim;
  std::int64_t dense_stride = 1;  // Older producers give no strides for a contiguous tensor.
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = source->shape[axis];
    view.strides[axis] = source->strides != nullptr ? source->strides[axis] : dense_stride;
    dense_stride *= view.shape[axis];
  }
  return view;
}

TensorView Arguments::optional_tensor(const char* name) {
  return skip_none() ? TensorView{} : tensor(name);
}

bool Arguments::flag(const char* name, const char* wanted) {
  const ffi::AnyView value = next(name);
  if (value.type_index() != kTVMFFIBool) fail_kind(name, value, wanted);
  return value.cast<bool>();
}

std::int64_t Arguments::wide_integer(const char* name) {
  const ffi::AnyView value = next(name);
  if (value.type_index() == kTVMFFIBigInt) fail_kind(name, value, "one of 64 bits");
  if (value.type_index() != kTVMFFIInt) fail_kind(name, value, "an int");
  return value.cast<std::int64_t>();
}

int Arguments::integer(const char* name) {
  if (next_is(kTVMFFIBigInt)) fail_kind(name, next(name), "one of 32 bits");
  const std::int64_t wide = wide_integer(name);
  if (wide != static_cast<int>(wide)) {
    check_.fail(std::string(name) + " is " + std::to_string(wide) + "; it must fit in 32 bits");
  }
  return static_cast<int>(wide);
}

std::optional<int> Arguments::optional_integer(const char* name) {
  return skip_none() ? std::nullopt : std::optional(integer(name));
}

int Arguments::optional_count(const char* name) {
  if (skip_none()) return 0;
  const int count = integer(name);
  if (count < 1) {
    check_.fail(std::string(name) + " is " + std::to_string(count) +
                "; it must be positive, or None");
  }
  return count;
}

double Arguments::real(const char* name, const char* wanted) {
  const ffi::AnyView value = next(name);
  if (value.type_index() != kTVMFFIFloat && value.type_index() != kTVMFFIInt) {
    fail_kind(name, value, wanted);
  }
  return value.cast<double>();
}

std::optional<float> Arguments::optional_real(const char* name) {
  if (skip_none()) return std::nullopt;
  return static_cast<float>(real(name, "a float, or None"));
}

Scale Arguments::scale(const char* name) {
  if (skip_none()) return {};
  if (next_is_tensor()) return {.tensor = tensor(name)};
  return {.value = static_cast<float>(real(name, "a float, a tensor, or None"))};
}

ffi::String Arguments::text(const char* name) {
  const ffi::AnyView value = next(name);
  std::optional<ffi::String> string = value.try_cast<ffi::String>();
  if (!string) fail_kind(name, value, "a str");
  return *std::move(string);
}

DType Arguments::dtype(const char* name) {
  const ffi::String wanted = text(name);
  for (const DTypeCode& known : kDTypeCodes) {
    if (wanted == dtype_name(known.dtype)) return known.dtype;
  }
  check_.fail_type(std::string(name) + " is '" + std::string(wanted) +
                   "'; it must be a data type such as float16 or bfloat16");
}

std::optional<DType> Arguments::optional_dtype(const char* name) {
  return skip_none() ? std::nullopt : std::optional(dtype(name));
}

Device Arguments::device(const char* name) {
  const ffi::AnyView value = next(name);
  if (value.type_index() != kTVMFFIDevice) fail_kind(name, value, "a device");
  return device_of(name, value.cast<DLDevice>());
}

DLDataType dlpack_type(DType dtype) {
  const DTypeCode& known = *std::ranges::find(kDTypeCodes, dtype, &DTypeCode::dtype);
  return {static_cast<std::uint8_t>(known.code), static_cast<std::uint8_t>(known.bits), 1};
}

Stream current_stream(Device device) {
  return device.kind == DeviceKind::kCuda ? TVMFFIEnvGetStream(kDLCUDA, device.index) : nullptr;
}

}  // namespace pagewarp::bindings
