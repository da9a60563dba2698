// pagewarp/kv_cache.h through the FFI. python/pagewarp/_kv_cache.py passes the same arguments.
#include "pagewarp/kv_cache.h"

#include <array>

#include "choice.h"
#include "core/element.h"
#include "export.h"
#include "kernels.h"
#include "kv_cache/cuda.h"

namespace pagewarp::bindings {
namespace {

void append(Arguments& in) {
  const AppendTensors tensors{.k = in.tensor("k"),
                              .v = in.tensor("v"),
                              .k_cache = in.tensor("k_cache"),
                              .v_cache = in.tensor("v_cache"),
                              .slots = in.tensor("slots"),
                              .status = in.optional_tensor("status")};
  const AppendOptions options{.layout = read_layout(in),
                              .k_scale = in.scale("k_scale"),
                              .v_scale = in.scale("v_scale"),
                              .compute_scales = in.flag("compute_scales")};
  append_kv(tensors, options, current_stream(tensors.k.device));
}

ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  const kv_cache::Config config{.type = element_of(in.dtype("dtype")),
                                .cache_type = element_of(in.dtype("kv_dtype")),
                                .head_dim = in.integer("head_dim"),
                                .value_dim = in.integer("value_dim"),
                                .compute_scales = in.flag("compute_scales")};
  return describe_kernels(std::array{kv_cache::kernel_source(config, limits)});
}

}  // namespace

PW_EXPORT(append_kv, "append_kv", append)
PW_EXPORT(append_kernels, "append_kv.kernels", kernels)

}  // namespace pagewarp::bindings
