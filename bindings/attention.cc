// pagewarp/attention.h through the FFI. python/pagewarp/_attention.py passes the same arguments.
#include "pagewarp/attention.h"

#include <tvm/ffi/container/array.h>

#include <memory>
#include <mutex>

#include "attention/checks.h"
#include "attention/cuda.h"
#include "attention_arguments.h"
#include "export.h"
#include "kernels.h"
#include "options.h"
#include "shared_plan.h"
#include "spec.h"
#include "variant.h"

namespace pagewarp::bindings {
namespace {

using SharedAttention = SharedPlan<AttentionPlan>;

template <KvIndex (*ReadKv)(Arguments&)>
ffi::Function bind_schedule(const std::shared_ptr<SharedAttention>& shared) {
  return closure("attention.schedule", [shared](Arguments& in) {
    const TensorView query_indptr = in.tensor("query_indptr");
    const KvIndex kv = ReadKv(in);
    const ScheduleHints hints{.causal = in.flag("causal"),
                              .window_left = in.optional_integer("window_left")};
    const std::scoped_lock lock(shared->mutex);
    shared->plan.schedule(query_indptr, kv, hints, current_stream(query_indptr.device));
  });
}

ffi::Function bind_run(const std::shared_ptr<SharedAttention>& shared) {
  return closure("attention.run", [shared](Arguments& in) {
    const AttentionTensors tensors = read_tensors(in);
    const RunOptions options(in);
    const std::scoped_lock lock(shared->mutex);
    shared->plan.run(tensors, options.get(), current_stream(tensors.q.device));
  });
}

/// Returns the plan's methods, which own it together, then the row size and type of its output.
ffi::Array<ffi::Any> make_plan(Arguments& in) {
  const AttentionSpec spec = attn::check_spec(in.check(), read_spec(in));
  const auto shared = std::make_shared<SharedAttention>(spec, in.optional_tensor("workspace"));
  return {bind_schedule<read_page_lists>(shared),
          bind_schedule<read_block_table>(shared),
          bind_schedule<read_ragged>(shared),
          bind_run(shared),
          bind_take_status("attention.take_status", shared),
          spec.value_dim,
          dtype_name(spec.out_dtype.value_or(spec.dtype))};
}

ffi::Array<ffi::Any> workspace_size(Arguments& in) {
  const WorkspaceSize size = attention_workspace_size(attn::check_spec(in.check(), read_spec(in)));
  return {size.minimum, size.preferred};
}

void single(Arguments& in) {
  const AttentionTensors tensors = read_tensors(in);
  const TensorView workspace = in.optional_tensor("workspace");
  const RunOptions options(in);
  attention(tensors, options.get(), workspace, current_stream(tensors.q.device));
}

std::size_t single_workspace_bytes(Arguments& in) {
  const AttentionTensors tensors = read_tensors(in);
  const RunOptions options(in);
  const AttentionSpec spec = attn::check_single(in.check(), tensors, options.get()).spec;
  return attention_workspace_size(spec).preferred;
}

ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  const AttentionSpec spec = attn::check_spec(in.check(), read_spec(in));
  const AttentionVariant* variant = read_variant(in);
  const u32 features = read_features(in) | (variant != nullptr ? attn::kVariant : 0U);
  return describe_kernels(attn::kernel_sources(spec, limits, features, variant));
}

}  // namespace

PW_EXPORT(attention_plan, "attention.plan", make_plan)
PW_EXPORT(attention_plan_workspace_size, "attention.plan", workspace_size)
PW_EXPORT(attention_workspace_size, "attention.workspace_size", workspace_size)
PW_EXPORT(attention, "attention", single)
PW_EXPORT(attention_single_workspace_bytes, "attention", single_workspace_bytes)
PW_EXPORT(attention_kernels, "attention.kernels", kernels)

}  // namespace pagewarp::bindings
