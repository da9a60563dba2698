#include "core/checks.h"

#include <algorithm>
#include <array>
#include <span>
#include <sstream>

namespace pagewarp {
namespace {

struct DTypeInfo {
  const char* name;
  int bytes;
};

constexpr DTypeInfo info_of(DType dtype) {
  switch (dtype) {
      // clang-format off
    case DType::kFloat16:    return {"float16", 2};
    case DType::kBFloat16:   return {"bfloat16", 2};
    case DType::kFloat32:    return {"float32", 4};
    case DType::kFloat64:    return {"float64", 8};
    case DType::kFloat8E4M3: return {"float8_e4m3fn", 1};
    case DType::kFloat8E5M2: return {"float8_e5m2", 1};
    case DType::kInt8:       return {"int8", 1};
    case DType::kUInt8:      return {"uint8", 1};
    case DType::kInt16:      return {"int16", 2};
    case DType::kUInt16:     return {"uint16", 2};
    case DType::kInt32:      return {"int32", 4};
    case DType::kUInt32:     return {"uint32", 4};
    case DType::kInt64:      return {"int64", 8};
    case DType::kUInt64:     return {"uint64", 8};
    case DType::kBool:       return {"bool", 1};
      // clang-format on
  }
  return {"unknown", 1};
}

std::string list_string(const std::array<std::int64_t, TensorView::kMaxRank>& values, int rank) {
  std::string text;
  for (const std::int64_t value :
       std::span(values).first(std::clamp(rank, 0, TensorView::kMaxRank))) {
    text += (text.empty() ? "" : ", ") + std::to_string(value);
  }
  return "[" + text + "]";
}

std::string axes_string(std::initializer_list<Axis> axes) {
  std::string text;
  for (const Axis& axis : axes) {
    if (!text.empty()) text += ", ";
    text += axis.name;
    if (axis.size != Axis::kAnySize) text += "=" + std::to_string(axis.size);
  }
  return "[" + text + "]";
}

}  // namespace

const char* dtype_name(DType dtype) { return info_of(dtype).name; }

int dtype_bytes(DType dtype) { return info_of(dtype).bytes; }

std::string to_string(Device device) {
  return device.kind == DeviceKind::kCpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

std::string number_string(double value) {
  std::ostringstream text;
  text << value;
  return text.str();
}

std::string shape_string(const TensorView& tensor) {
  return list_string(tensor.shape, tensor.rank);
}

void Checker::address(const char* name, const TensorView& tensor, int alignment_bytes) const {
  if (tensor.data == nullptr) {
    fail(std::string(name) + " has shape " + shape_string(tensor) +
         " and a null pointer; only an empty tensor may have one");
  }
  const std::uintptr_t excess =
      reinterpret_cast<std::uintptr_t>(tensor.data) & static_cast<unsigned>(alignment_bytes - 1);
  if (excess != 0) {
    fail(std::string(name) + " starts " + std::to_string(excess) + " bytes past a multiple of " +
         std::to_string(alignment_bytes) + "; it must be aligned to " +
         std::to_string(alignment_bytes) + " bytes");
  }
}

void* Checker::one_element(const char* name, const TensorView& tensor, Device device,
                           DType dtype) const {
  if (!has_one_element(tensor)) {
    fail(std::string(name) + " has shape " + shape_string(tensor) + "; it must have one element");
  }
  if (tensor.dtype != dtype) fail_dtype(name, tensor.dtype, {dtype});
  on_device(name, tensor, device);
  address(name, tensor, dtype_bytes(dtype));
  return tensor.data;
}

void Checker::elements(const char* name, const TensorView& tensor) const {
  if (is_empty(tensor)) return;
  address(name, tensor, dtype_bytes(tensor.dtype));
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.strides[axis] < 0 && tensor.shape[axis] > 1) {
      fail_strides(name, tensor, "none may be negative");
    }
  }
}

void Checker::rows(const char* name, const TensorView& tensor, int alignment_bytes) const {
  if (is_empty(tensor)) return;
  const int last = tensor.rank - 1;
  if (tensor.strides[last] != 1 && tensor.shape[last] > 1) {
    fail_strides(name, tensor, "its last axis must have stride 1");
  }
  const std::uint64_t element_bytes = dtype_bytes(tensor.dtype);
  for (int axis = 0; axis < last; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    if (tensor.strides[axis] < 0) fail_strides(name, tensor, "none may be negative");
    if (((tensor.strides[axis] * element_bytes) & (alignment_bytes - 1)) != 0) {
      fail_strides(name, tensor,
                   "each row must be aligned to " + std::to_string(alignment_bytes) + " bytes");
    }
  }
  address(name, tensor, alignment_bytes);
}

// Each axis must step over all that the axes of smaller stride span. Slices and transposes of a
// dense array always do.
void Checker::distinct_elements(const char* name, const TensorView& tensor) const {
  if (is_empty(tensor)) return;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    std::int64_t span = 1;
    for (int inner = 0; inner < tensor.rank; ++inner) {
      if (inner != axis && tensor.strides[inner] <= tensor.strides[axis]) {
        span += (tensor.shape[inner] - 1) * tensor.strides[inner];
      }
    }
    if (tensor.strides[axis] < span) {
      fail_strides(name, tensor, "the rows of an output must not overlap or interleave");
    }
  }
}

std::int64_t Checker::contiguous(const char* name, const TensorView& tensor) const {
  if (tensor.rank < 0 || tensor.rank > TensorView::kMaxRank) {
    fail_range(("the rank of " + std::string(name)).c_str(), tensor.rank, 0, TensorView::kMaxRank);
  }
  if (is_empty(tensor)) return 0;
  std::int64_t count = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && (tensor.shape[axis] < 0 || tensor.strides[axis] != count)) {
      fail_strides(name, tensor, "it must be contiguous");
    }
    count *= tensor.shape[axis];
  }
  address(name, tensor, dtype_bytes(tensor.dtype));
  return count;
}

void Checker::apart(std::initializer_list<NamedTensor> outputs,
                    std::initializer_list<NamedTensor> inputs) const {
  for (const NamedTensor& output : outputs) {
    if (output.tensor.data == nullptr) continue;
    for (const NamedTensor* other = &output + 1; other != outputs.end(); ++other) {
      apart(output.name, output.tensor, other->name, other->tensor);
    }
    for (const NamedTensor& other : inputs) {
      apart(output.name, output.tensor, other.name, other.tensor);
    }
  }
}

std::size_t Checker::workspace(const TensorView& workspace, Device device,
                               std::size_t minimum_bytes) const {
  std::int64_t count = 0;
  if (workspace.given()) {
    count = contiguous("workspace", workspace);
    on_device("workspace", workspace, device);
    if (count > 0) address("workspace", workspace, 16);
  }
  const auto bytes = static_cast<std::size_t>(count * dtype_bytes(workspace.dtype));
  if (bytes < minimum_bytes) {
    fail("workspace " +
         (workspace.given() ? "has " + std::to_string(bytes) + " bytes" : "is not given") +
         "; it must have at least " + std::to_string(minimum_bytes) + " bytes");
  }
  return bytes;
}

void Checker::fail(const std::string& problem) const {
  throw ValueError(operation_ + (": " + problem));
}

void Checker::fail_type(const std::string& problem) const {
  throw TypeError(operation_ + (": " + problem));
}

void Checker::fail_range(const char* name, std::int64_t value, std::int64_t low,
                         std::int64_t high) const {
  fail(std::string(name) + " is " + std::to_string(value) + "; it must be from " +
       std::to_string(low) + " to " + std::to_string(high));
}

void Checker::fail_multiple(const char* name, std::int64_t value, int factor) const {
  fail(name + (" is " + std::to_string(value)) + "; it must be a multiple of " +
       std::to_string(factor));
}

void Checker::fail_positive(const char* name, float value) const {
  const bool subnormal = value > 0 && std::isfinite(value);
  fail(name + (" is " + number_string(value)) + "; it must be " +
       (subnormal ? "at least 2^-126" : "positive and finite in float32"));
}

void Checker::fail_shape(const char* name, const TensorView& tensor,
                         std::initializer_list<Axis> axes) const {
  fail(name + (tensor.given() ? " has shape " + shape_string(tensor) : " is not given") +
       "; it must be " + axes_string(axes));
}

void Checker::fail_dtype(const char* name, DType actual,
                         std::initializer_list<DType> wanted) const {
  std::string names;
  for (const DType& dtype : wanted) {
    if (!names.empty()) names += &dtype + 1 == wanted.end() ? " or " : ", ";
    names += dtype_name(dtype);
  }
  fail_type(std::string(name) + " has dtype " + dtype_name(actual) + "; it must be " + names);
}

void Checker::fail_device(const char* name, Device actual, Device wanted) const {
  fail(std::string(name) + " is on device " + to_string(actual) + "; it must be on " +
       to_string(wanted));
}

void Checker::fail_strides(const char* name, const TensorView& tensor,
                           const std::string& rule) const {
  fail(std::string(name) + " has shape " + shape_string(tensor) + " and strides " +
       list_string(tensor.strides, tensor.rank) + "; " + rule);
}

void Checker::fail_shared(const char* output_name, const char* other_name) const {
  fail(std::string(output_name) + " starts at the same address as " + other_name +
       "; an output must not overlap another tensor");
}

}  // namespace pagewarp
