// Argument checks that every family shares. They run on each call, so a check that passes builds
// no string and allocates nothing.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>

#include "pagewarp/error.h"
#include "pagewarp/kv_layout.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

/// The name that PyTorch and NumPy use, such as "bfloat16".
const char* dtype_name(DType dtype);
int dtype_bytes(DType dtype);

/// "cpu" or "cuda:0".
std::string to_string(Device device);

/// "0.5" or "1e+06".
std::string number_string(double value);

/// "[2, 8, 128]".
std::string shape_string(const TensorView& tensor);

inline bool is_empty(const TensorView& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return true;
  }
  return false;
}

inline bool has_one_element(const TensorView& tensor) {
  return tensor.given() && tensor.rank <= TensorView::kMaxRank &&
         std::all_of(tensor.shape.begin(), tensor.shape.begin() + tensor.rank,
                     [](std::int64_t size) { return size == 1; });
}

/// Frameworks leave any value in the stride of an axis of size 1, so that one is 0.
inline std::int64_t stride_bytes(const TensorView& tensor, int axis) {
  return tensor.shape[axis] > 1 ? tensor.strides[axis] * dtype_bytes(tensor.dtype) : 0;
}

inline bool is_given(const Scale& scale) { return scale.tensor.given() || scale.value != 1; }

struct NamedTensor {
  const char* name;
  const TensorView& tensor;
};

/// An axis that a tensor must have. Without a size, it may have any.
struct Axis {
  static constexpr std::int64_t kAnySize = -1;

  const char* name;
  std::int64_t size = kAnySize;
};

/// Throws ValueError or TypeError as "operation: argument and its value; the rule".
class Checker {
 public:
  constexpr explicit Checker(const char* operation) : operation_(operation) {}

  [[noreturn, gnu::cold]] void fail(const std::string& problem) const;
  [[noreturn, gnu::cold]] void fail_type(const std::string& problem) const;

  void range(const char* name, std::int64_t value, std::int64_t low, std::int64_t high) const {
    if (value < low || value > high) fail_range(name, value, low, high);
  }

  void multiple(const char* name, std::int64_t value, int factor) const {
    if (value % factor != 0) fail_multiple(name, value, factor);
  }

  /// The value and its reciprocal are positive and finite.
  void positive(const char* name, float value) const {
    if (!std::isnormal(value) || value < 0) fail_positive(name, value);
  }

  /// The tensor is given, and is of this device, type and shape.
  void tensor(const char* name, const TensorView& tensor, Device device, DType dtype,
              std::initializer_list<Axis> axes) const {
    shape(name, tensor, axes);
    if (tensor.dtype != dtype) fail_dtype(name, tensor.dtype, {dtype});
    on_device(name, tensor, device);
  }

  /// The same for any of several types.
  void tensor(const char* name, const TensorView& tensor, Device device,
              std::initializer_list<DType> any, std::initializer_list<Axis> axes) const {
    shape(name, tensor, axes);
    dtype(name, tensor, any);
    on_device(name, tensor, device);
  }

  /// The tensor, which is given, has one element in any number of axes. Returns its address.
  void* one_element(const char* name, const TensorView& tensor, Device device, DType dtype) const;

  /// The word in which a call's faults set their bits, or null if it is not given.
  [[nodiscard]] Status* status(const TensorView& status, Device device) const {
    if (!status.given()) return nullptr;
    if (!has_one_element(status)) fail_shape("status", status, {{"elements", 1}});
    return static_cast<Status*>(one_element("status", status, device, DType::kInt32));
  }

  void dtype(const char* name, const TensorView& tensor, std::initializer_list<DType> any) const {
    if (std::ranges::find(any, tensor.dtype) == any.end()) fail_dtype(name, tensor.dtype, any);
  }

  void shape(const char* name, const TensorView& tensor, std::initializer_list<Axis> axes) const {
    if (tensor.rank != static_cast<int>(axes.size())) fail_shape(name, tensor, axes);
    const std::int64_t* size = tensor.shape.data();
    for (const Axis& axis : axes) {
      if (*size < 0 || (axis.size != Axis::kAnySize && *size != axis.size)) {
        fail_shape(name, tensor, axes);
      }
      ++size;
    }
  }

  void on_device(const char* name, const TensorView& tensor, Device device) const {
    const bool both_cpu = tensor.device.kind == DeviceKind::kCpu && device.kind == DeviceKind::kCpu;
    if (tensor.device != device && !both_cpu) fail_device(name, tensor.device, device);
  }

  // The layout checks below pass any empty tensor, and ignore the stride of an axis of size 1.

  /// The data is not null, each element is aligned to its size, and no stride is negative.
  void elements(const char* name, const TensorView& tensor) const;

  /// As `elements`; also the last axis has stride 1, and each row along it starts on a multiple
  /// of `alignment_bytes`, a power of two.
  void rows(const char* name, const TensorView& tensor, int alignment_bytes) const;

  /// As `elements`; also the tensor is row-major with no gaps. Returns its number of elements.
  std::int64_t contiguous(const char* name, const TensorView& tensor) const;

  /// No two elements share an address, as an output needs. Strides must not be negative.
  void distinct_elements(const char* name, const TensorView& tensor) const;

  /// Two tensors do not start at the same address: the one overlap that is certain at no cost.
  void apart(const char* output_name, const TensorView& output, const char* other_name,
             const TensorView& other) const {
    if (output.data == other.data && output.data != nullptr && !is_empty(output) &&
        !is_empty(other)) {
      fail_shared(output_name, other_name);
    }
  }

  /// Likewise for each output, against the other outputs and the inputs. Any may be absent.
  void apart(std::initializer_list<NamedTensor> outputs,
             std::initializer_list<NamedTensor> inputs) const;

  /// Returns the size in bytes of a contiguous tensor of any type, which is aligned to 16 bytes
  /// and holds `minimum_bytes`. One that is not given has size 0.
  [[nodiscard]] std::size_t workspace(const TensorView& workspace, Device device,
                                      std::size_t minimum_bytes) const;

 private:
  void address(const char* name, const TensorView& tensor, int alignment_bytes) const;

  [[noreturn, gnu::cold]] void fail_range(const char* name, std::int64_t value, std::int64_t low,
                                          std::int64_t high) const;
  [[noreturn, gnu::cold]] void fail_multiple(const char* name, std::int64_t value,
                                             int factor) const;
  [[noreturn, gnu::cold]] void fail_positive(const char* name, float value) const;
  [[noreturn, gnu::cold]] void fail_shape(const char* name, const TensorView& tensor,
                                          std::initializer_list<Axis> axes) const;
  [[noreturn, gnu::cold]] void fail_dtype(const char* name, DType actual,
                                          std::initializer_list<DType> wanted) const;
  [[noreturn, gnu::cold]] void fail_device(const char* name, Device actual, Device wanted) const;
  [[noreturn, gnu::cold]] void fail_strides(const char* name, const TensorView& tensor,
                                            const std::string& rule) const;
  [[noreturn, gnu::cold]] void fail_shared(const char* output_name, const char* other_name) const;

  const char* operation_;
};

}  // namespace pagewarp
