// pagewarp/rope.h through the FFI. python/pagewarp/_rope.py passes the same arguments.
#include "pagewarp/rope.h"

#include <array>

#include "choice.h"
#include "core/element.h"
#include "export.h"
#include "kernels.h"
#include "rope/cuda.h"

namespace pagewarp::bindings {
namespace {

RopeOptions read_options(Arguments& in) {
  RopeOptions options;
  options.rotary_dim = in.optional_count("rotary_dim");
  options.interleaved = in.flag("interleaved");
  options.q_out_scale = in.scale("q_out_scale");
  options.k_out_scale = in.scale("k_out_scale");
  if (!in.skip_none()) options.rope = {in.real("rope.theta"), in.real("rope.scale")};
  if (!in.skip_none()) {
    options.ramp = RopeRamp{in.real("ramp.low"), in.real("ramp.high"), in.real("ramp.context")};
  }
  return options;
}

/// The arguments of a cache come last, if there is one.
void rotate(Arguments& in) {
  const RopeTensors tensors{.q = in.tensor("q"),
                            .k = in.optional_tensor("k"),
                            .q_out = in.tensor("q_out"),
                            .k_out = in.optional_tensor("k_out"),
                            .positions = in.optional_tensor("positions"),
                            .indptr = in.optional_tensor("indptr"),
                            .offsets = in.optional_tensor("offsets"),
                            .cos_sin = in.optional_tensor("cos_sin"),
                            .status = in.optional_tensor("status")};
  const RopeOptions options = read_options(in);
  if (in.at_end()) {
    apply_rope(tensors, options, current_stream(tensors.q.device));
    return;
  }
  const RopeCache cache{.v = in.tensor("v"),
                        .k_cache = in.tensor("k_cache"),
                        .v_cache = in.tensor("v_cache"),
                        .slots = in.tensor("slots"),
                        .options = {.layout = read_layout(in),
                                    .k_scale = in.scale("k_scale"),
                                    .v_scale = in.scale("v_scale"),
                                    .compute_scales = in.flag("compute_scales")}};
  apply_rope(tensors, cache, options, current_stream(tensors.q.device));
}

/// The kernel of a valid call whose rows are as aligned as their sizes allow.
ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  rope::Config config{};
  const DType dtype = in.dtype("dtype");
  config.type = element_of(dtype);
  config.head_dim = in.integer("head_dim");
  config.rotary_dim = in.integer("rotary_dim");
  in.check().range("head_dim", config.head_dim, 2, rope::kMaxHeadDim);
  in.check().range("rotary_dim", config.rotary_dim, 2, config.head_dim);
  config.interleaved = in.flag("interleaved");
  const std::optional<DType> table = in.optional_dtype("table_dtype");
  config.table = table.has_value();
  config.fit_run(run_dividing(config.head_dim));
  config.table_type = element_of(table.value_or(dtype));
  config.q_out_type = element_of(in.dtype("q_out_dtype"));
  config.k_out_type = element_of(in.dtype("k_out_dtype"));
  config.value_dim = in.optional_count("value_dim");
  config.cache_type = element_of(in.dtype("kv_dtype"));
  config.compute_scales = in.flag("compute_scales");
  return describe_kernels(std::array{rope::kernel_source(config, limits)});
}

}  // namespace

PW_EXPORT(apply_rope, "apply_rope", rotate)
PW_EXPORT(rope_kernels, "apply_rope.kernels", kernels)

}  // namespace pagewarp::bindings
