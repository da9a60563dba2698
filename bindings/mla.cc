// MLA and sparse MLA through the FFI. python/pagewarp/_mla.py passes the same arguments.
#include "pagewarp/mla.h"

#include <tvm/ffi/container/array.h>

#include <memory>
#include <mutex>

#include "attention_arguments.h"
#include "core/element.h"
#include "export.h"
#include "kernels.h"
#include "mla/checks.h"
#include "mla/sources.h"
#include "mla_cache.h"
#include "shared_plan.h"

namespace pagewarp::bindings {
namespace {

MlaSpec read_mla_spec(Arguments& in) {
  return mla::check_spec(in.check(), {.device = in.device("device"),
                                      .dtype = in.dtype("dtype"),
                                      .heads = in.integer("heads"),
                                      .page_size = in.integer("page_size"),
                                      .max_requests = in.integer("max_requests"),
                                      .max_query_tokens = in.integer("max_query_tokens"),
                                      .max_query_len = in.optional_count("max_query_len")});
}

MlaTensors read_mla_tensors(Arguments& in) {
  return {.q = in.tensor("q"),
          .q_rope = in.optional_tensor("q_rope"),
          .cache = read_mla_cache(in),
          .out = in.tensor("out"),
          .lse = in.optional_tensor("lse")};
}

MlaOptions read_mla_options(Arguments& in) {
  return {.scale = static_cast<float>(in.real("scale")),
          .sinks = in.optional_tensor("sinks"),
          .lse_base2 = in.flag("lse_base2"),
          .q_scale = in.scale("q_scale"),
          .out_scale = in.scale("out_scale")};
}

using SharedMla = SharedPlan<MlaPlan>;

template <KvIndex (*ReadKv)(Arguments&)>
ffi::Function bind_schedule(const std::shared_ptr<SharedMla>& shared) {
  return closure("mla.schedule", [shared](Arguments& in) {
    const TensorView query_indptr = in.tensor("query_indptr");
    const KvIndex kv = ReadKv(in);
    const bool causal = in.flag("causal");
    const std::scoped_lock lock(shared->mutex);
    shared->plan.schedule(query_indptr, kv, causal, current_stream(query_indptr.device));
  });
}

ffi::Function bind_run(const std::shared_ptr<SharedMla>& shared) {
  return closure("mla.run", [shared](Arguments& in) {
    const MlaTensors tensors = read_mla_tensors(in);
    MlaOptions options = read_mla_options(in);
    options.causal = in.flag("causal");
    const std::scoped_lock lock(shared->mutex);
    shared->plan.run(tensors, options, current_stream(tensors.q.device));
  });
}

/// Returns the plan's methods, which own it together.
ffi::Array<ffi::Any> make_plan(Arguments& in) {
  const MlaSpec spec = read_mla_spec(in);
  const auto shared = std::make_shared<SharedMla>(spec, in.optional_tensor("workspace"));
  return {bind_schedule<read_page_lists>(shared), bind_schedule<read_block_table>(shared),
          bind_run(shared), bind_take_status("mla.take_status", shared)};
}

ffi::Array<ffi::Any> workspace_size(Arguments& in) {
  const WorkspaceSize size = mla_workspace_size(read_mla_spec(in));
  return {size.minimum, size.preferred};
}

void sparse(Arguments& in) {
  const MlaTensors tensors = read_mla_tensors(in);
  const MlaOptions options = read_mla_options(in);
  const ChosenSlots chosen{.slots = in.tensor("slots"),
                           .counts = in.optional_tensor("counts"),
                           .status = in.optional_tensor("status")};
  const TensorView workspace = in.optional_tensor("workspace");
  sparse_mla(tensors, chosen, options, workspace, current_stream(tensors.q.device));
}

std::size_t sparse_workspace_bytes(Arguments& in) {
  const Device device = in.device("device");
  return sparse_mla_workspace_size(device, in.integer("heads")).preferred;
}

/// No kernel depends on the heads or on a plan's maxima.
ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  const Element type = element_of(in.dtype("dtype"));
  const mla::CacheFormat format{.latent_type = element_of(in.dtype("latent_dtype")),
                                .rope_type = element_of(in.dtype("rope_dtype")),
                                .group_scales = in.flag("group_scales")};
  const mla::Choice choice = in.flag("sparse")
                                 ? mla::choose_sparse(1, limits)
                                 : mla::choose_dense({.heads = 1, .max_query_len = 1}, limits);
  return describe_kernels(mla::kernel_sources(choice, type, format));
}

}  // namespace

PW_EXPORT(mla_plan, "mla.plan", make_plan)
PW_EXPORT(mla_plan_workspace_size, "mla.plan", workspace_size)
PW_EXPORT(mla_workspace_size, "mla.workspace_size", workspace_size)
PW_EXPORT(sparse_mla, "sparse_mla", sparse)
PW_EXPORT(sparse_mla_workspace_bytes, "sparse_mla.workspace_size", sparse_workspace_bytes)
PW_EXPORT(mla_kernels, "mla.kernels", kernels)

}  // namespace pagewarp::bindings
