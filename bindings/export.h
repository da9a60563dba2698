// Makes FFI functions whose failures arrive in Python as ValueError, TypeError or RuntimeError.
#pragma once

#include <tvm/ffi/function.h>

#include <cstdint>
#include <exception>
#include <new>
#include <type_traits>
#include <utility>

#include "arguments.h"
#include "pagewarp/error.h"

namespace pagewarp::bindings {

/// Calls `body(Arguments&)`. The errors carry no C++ backtrace: the message says all there is.
template <class Body>
void call(const char* operation, const Body& body, ffi::PackedArgs packed, ffi::Any* result) {
  try {
    Arguments arguments(operation, packed);
    if constexpr (std::is_void_v<decltype(body(arguments))>) {
      body(arguments);
    } else {
      *result = body(arguments);
    }
  } catch (const ffi::Error&) {
    throw;
  } catch (const ValueError& error) {
    throw ffi::Error("ValueError", error.what(), "");
  } catch (const TypeError& error) {
    throw ffi::Error("TypeError", error.what(), "");
  } catch (const std::bad_alloc&) {
    throw ffi::Error("MemoryError", std::string(operation) + ": the host is out of memory", "");
  } catch (const std::exception& error) {
    throw ffi::Error("RuntimeError", error.what(), "");
  }
}

/// A function value that owns whatever `body` has captured.
template <class Body>
ffi::Function closure(const char* operation, Body body) {
  return ffi::Function::FromPacked(
      [operation, owned = std::move(body)](ffi::PackedArgs packed, ffi::Any* result) {
        call(operation, owned, packed, result);
      });
}

}  // namespace pagewarp::bindings

/// Exports `body` as the function `name` of the module.
#define PW_EXPORT(name, operation, body)                                                      \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void* /*self*/, const TVMFFIAny* args,   \
                                                     std::int32_t count, TVMFFIAny* result) { \
    TVM_FFI_SAFE_CALL_BEGIN();                                                                \
    ::pagewarp::bindings::call(operation, body,                                               \
                               {reinterpret_cast<const ::tvm::ffi::AnyView*>(args), count},   \
                               reinterpret_cast<::tvm::ffi::Any*>(result));                   \
    TVM_FFI_SAFE_CALL_END();                                                                  \
  }
