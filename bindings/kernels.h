// Kernel sources on their way to python/pagewarp/_compile.py.
#pragma once

#include <tvm/ffi/container/array.h>

#include <span>
#include <string>

#include "export.h"
#include "runtime/compile.h"
#include "runtime/device_limits.h"

namespace pagewarp::bindings {

inline DeviceLimits read_limits(Arguments& in) {
  const DeviceLimits hardware = limits_of_arch(in.integer("arch"));
  return apply_kernel_set(hardware, std::string(in.text("kernel_set")));
}

inline ffi::Array<ffi::Any> describe_kernels(std::span<const KernelSource> sources) {
  ffi::Array<ffi::Any> rows;
  for (const KernelSource& source : sources) {
    const ffi::Function compile = closure("compile", [source](Arguments& /*in*/) {
      const CompiledKernel compiled = fetch_cubin(source);
      return ffi::Array<ffi::Any>{compiled.log, compiled.from_cache};
    });
    rows.push_back(
        ffi::Array<ffi::Any>{source.entry, source.text, source.arch, source.feature_arch, compile});
  }
  return rows;
}

}  // namespace pagewarp::bindings
