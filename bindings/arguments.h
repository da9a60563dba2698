// Reads the arguments of an FFI call as pagewarp's types, and names the one that does not fit.
#pragma once

#include <tvm/ffi/function.h>

#include <cstdint>
#include <optional>
#include <string>

#include "core/checks.h"
#include "pagewarp/kv_layout.h"
#include "pagewarp/tensor.h"

namespace pagewarp::bindings {

namespace ffi = tvm::ffi;

/// Each reader takes the next argument. Call them in separate statements or within braces, as
/// C++ does not order the arguments of a function call.
class Arguments {
 public:
  Arguments(const char* operation, ffi::PackedArgs packed) : check_(operation), packed_(packed) {}

  [[nodiscard]] const Checker& check() const { return check_; }

  [[nodiscard]] bool at_end() const { return position_ == packed_.size(); }
  [[nodiscard]] bool next_is_tensor() const;
  [[nodiscard]] bool next_is_integer() const;
  /// Takes the next argument only if it is None, and says whether it did.
  bool skip_none();

  // `wanted` ends the message for an argument of another kind.

  TensorView tensor(const char* name);
  TensorView optional_tensor(const char* name);
  bool flag(const char* name, const char* wanted = "a bool");
  int integer(const char* name);
  std::int64_t wide_integer(const char* name);
  std::optional<int> optional_integer(const char* name);
  /// A positive integer, or None, which the C++ API writes as 0.
  int optional_count(const char* name);
  double real(const char* name, const char* wanted = "a float");
  std::optional<float> optional_real(const char* name);
  /// A number, a tensor, or None for 1.
  Scale scale(const char* name);
  ffi::String text(const char* name);
  /// A name as `dtype_name` gives it.
  DType dtype(const char* name);
  std::optional<DType> optional_dtype(const char* name);
  Device device(const char* name);

  /// It lives at least as long as the call.
  template <class Object>
  const Object& object(const char* name, const char* wanted) {
    const ffi::AnyView value = next(name);
    const auto* found = value.as<Object>();
    if (found == nullptr) fail_kind(name, value, wanted);
    return *found;
  }

 private:
  ffi::AnyView next(const char* name);
  [[nodiscard]] bool next_is(int type_index) const;
  [[noreturn]] void fail_kind(const char* name, ffi::AnyView value, const char* wanted) const;
  [[nodiscard]] Device device_of(const char* name, DLDevice device) const;

  Checker check_;
  ffi::PackedArgs packed_;
  int position_ = 0;
};

/// The DLPack code of a type.
DLDataType dlpack_type(DType dtype);

/// The stream that the framework of the call's tensors has current on that device.
Stream current_stream(Device device);

}  // namespace pagewarp::bindings
