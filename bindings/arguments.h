// Reads the arguments of an FFI call as pagewarp's types, and names the one that does not fit.
#pragma once

#include <tvm/ffi/function.h>

#include <optional>
#include <string>

#include "core/checks.h"
#include "pagewarp/tensor.h"

namespace pagewarp::bindings {

namespace ffi = tvm::ffi;

/// Each reader takes the next argument. Call them in separate statements or within braces, as
/// C++ does not order the arguments of a function call.
class Arguments {
 public:
  Arguments(const char* operation, ffi::PackedArgs packed) : check_(operation), packed_(packed) {}

  [[nodiscard]] const Checker& check() const { return check_; }

  TensorView tensor(const char* name);
  TensorView optional_tensor(const char* name);
  bool flag(const char* name);
  int integer(const char* name);
  /// A positive integer, or None, which the C++ API writes as 0.
  int optional_count(const char* name);
  std::optional<float> optional_real(const char* name);
  ffi::String text(const char* name);
  /// A name as `dtype_name` gives it.
  DType dtype(const char* name);
  Device device(const char* name);

 private:
  ffi::AnyView next(const char* name);
  bool skip_none();
  [[noreturn]] void fail_kind(const char* name, ffi::AnyView value, const char* wanted) const;
  [[nodiscard]] Device device_of(const char* name, DLDevice device) const;

  Checker check_;
  ffi::PackedArgs packed_;
  int position_ = 0;
};

/// The stream that the framework of the call's tensors has current on that device.
Stream current_stream(Device device);

}  // namespace pagewarp::bindings
