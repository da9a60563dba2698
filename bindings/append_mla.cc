// `append_mla` through the FFI. python/pagewarp/_append_mla.py passes the same arguments.
#include <array>

#include "core/element.h"
#include "export.h"
#include "kernels.h"
#include "kv_cache/cuda.h"
#include "mla_cache.h"
#include "pagewarp/mla.h"

namespace pagewarp::bindings {
namespace {

void append(Arguments& in) {
  const AppendMlaTensors tensors{.rows = in.tensor("rows"),
                                 .rope = in.optional_tensor("rope"),
                                 .cache = read_mla_cache(in),
                                 .slots = in.tensor("slots"),
                                 .status = in.optional_tensor("status")};
  const bool power_of_two_scales = in.flag("power_of_two_scales");
  append_mla(tensors, power_of_two_scales, current_stream(tensors.rows.device));
}

ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  const kv_cache::MlaConfig config{.type = element_of(in.dtype("dtype")),
                                   .latent_type = element_of(in.dtype("latent_dtype")),
                                   .rope_type = element_of(in.dtype("rope_dtype")),
                                   .group_scales = in.flag("group_scales")};
  return describe_kernels(std::array{kv_cache::kernel_source(config, limits)});
}

}  // namespace

PW_EXPORT(append_mla, "append_mla", append)
PW_EXPORT(append_mla_kernels, "append_mla.kernels", kernels)

}  // namespace pagewarp::bindings
