// The kernel cache, the compiler search and the diagnosis, through the FFI.
#include "pagewarp/runtime.h"

#include <tvm/ffi/container/array.h>

#include "core/threads.h"
#include "export.h"
#include "runtime/compile.h"
#include "runtime/cuda_device.h"
#include "runtime/diagnose.h"

namespace pagewarp::bindings {
namespace {

ffi::Array<ffi::Any> describe_cache(Arguments& /*in*/) {
  const CacheUsage usage = cache_usage();
  return {cache_directory(), usage.entries, usage.bytes};
}

void empty_cache(Arguments& /*in*/) { clear_cache(); }

void add_nvrtc_directory(Arguments& in) { add_nvrtc_search_directory(in.text("directory")); }

int arch_of_gpu(Arguments& in) { return CudaDevice::get(in.integer("index")).limits().arch; }

int thread_count(Arguments& /*in*/) { return cpu_threads(); }

ffi::Array<ffi::Any> findings(Arguments& /*in*/) {
  ffi::Array<ffi::Any> rows;
  for (const Finding& finding : diagnose()) {
    rows.push_back(ffi::Array<ffi::Any>{finding.topic, finding.detail, finding.remedy,
                                        static_cast<int>(finding.severity)});
  }
  return rows;
}

}  // namespace

PW_EXPORT(describe_cache, "cache", describe_cache)
PW_EXPORT(clear_cache, "cache", empty_cache)
PW_EXPORT(add_nvrtc_search_directory, "nvrtc", add_nvrtc_directory)
PW_EXPORT(arch_of_gpu, "device", arch_of_gpu)
PW_EXPORT(cpu_threads, "threads", thread_count)
PW_EXPORT(diagnose, "doctor", findings)

}  // namespace pagewarp::bindings
