// pagewarp/attention.h through the FFI. python/pagewarp/_attention.py passes the same arguments.
#include "pagewarp/attention.h"

#include <tvm/ffi/container/array.h>

#include <memory>
#include <mutex>

#include "attention/checks.h"
#include "attention/cuda.h"
#include "export.h"
#include "runtime/compile.h"

namespace pagewarp::bindings {
namespace {

AttentionSpec read_spec(Arguments& in) {
  return {.device = in.device("device"),
          .dtype = in.dtype("dtype"),
          .query_heads = in.integer("query_heads"),
          .kv_heads = in.integer("kv_heads"),
          .head_dim = in.integer("head_dim"),
          .page_size = in.optional_count("page_size"),
          .max_requests = in.integer("max_requests"),
          .max_query_tokens = in.integer("max_query_tokens"),
          .max_query_len = in.optional_count("max_query_len")};
}

KvIndex read_page_lists(Arguments& in) {
  return PageLists{in.tensor("kv.indptr"), in.tensor("kv.pages"), in.tensor("kv.last_page_len")};
}

KvIndex read_block_table(Arguments& in) {
  return BlockTable{in.tensor("kv.pages"), in.tensor("kv.kv_lens")};
}

KvIndex read_ragged(Arguments& in) { return RaggedKv{in.tensor("kv.indptr")}; }

AttentionTensors read_tensors(Arguments& in) {
  return {.q = in.tensor("q"),
          .k = in.tensor("k"),
          .v = in.tensor("v"),
          .out = in.tensor("out"),
          .lse = in.optional_tensor("lse")};
}

KvLayout read_layout(Arguments& in) {
  const ffi::String layout = in.text("layout");
  if (layout == "NHD") return KvLayout::kNHD;
  if (layout == "HND") return KvLayout::kHND;
  in.check().fail("layout is '" + std::string(layout) + "'; it must be 'NHD' or 'HND'");
}

AttentionOptions read_options(Arguments& in) {
  return {
      .causal = in.flag("causal"), .scale = in.optional_real("scale"), .layout = read_layout(in)};
}

/// Calls run without the GIL, so the lock keeps two Python threads from corrupting one plan.
struct SharedPlan {
  SharedPlan(const AttentionSpec& spec, const TensorView& workspace) : plan(spec, workspace) {}

  AttentionPlan plan;
  std::mutex mutex;
};

template <KvIndex (*ReadKv)(Arguments&)>
ffi::Function bind_schedule(const std::shared_ptr<SharedPlan>& shared) {
  return closure("attention.schedule", [shared](Arguments& in) {
    const TensorView query_indptr = in.tensor("query_indptr");
    const KvIndex kv = ReadKv(in);
    const ScheduleHints hints{.causal = in.flag("causal")};
    const std::scoped_lock lock(shared->mutex);
    shared->plan.schedule(query_indptr, kv, hints, current_stream(query_indptr.device));
  });
}

ffi::Function bind_run(const std::shared_ptr<SharedPlan>& shared) {
  return closure("attention.run", [shared](Arguments& in) {
    const AttentionTensors tensors = read_tensors(in);
    const AttentionOptions options = read_options(in);
    const std::scoped_lock lock(shared->mutex);
    shared->plan.run(tensors, options, current_stream(tensors.q.device));
  });
}

/// The FFI learns a framework's stream only from a tensor argument, so this takes the workspace.
ffi::Function bind_take_status(const std::shared_ptr<SharedPlan>& shared) {
  return closure("attention.take_status", [shared](Arguments& in) {
    const Device device = in.optional_tensor("workspace").device;
    const std::scoped_lock lock(shared->mutex);
    return shared->plan.take_status(current_stream(device));
  });
}

/// Returns the plan's methods, which own it together.
ffi::Array<ffi::Any> make_plan(Arguments& in) {
  const AttentionSpec spec = read_spec(in);
  const auto shared = std::make_shared<SharedPlan>(spec, in.optional_tensor("workspace"));
  return {bind_schedule<read_page_lists>(shared), bind_schedule<read_block_table>(shared),
          bind_schedule<read_ragged>(shared), bind_run(shared), bind_take_status(shared)};
}

ffi::Array<ffi::Any> workspace_size(Arguments& in) {
  const WorkspaceSize size = attention_workspace_size(attn::check_spec(in.check(), read_spec(in)));
  return {size.minimum, size.preferred};
}

void single(Arguments& in) {
  const AttentionTensors tensors = read_tensors(in);
  const AttentionOptions options = read_options(in);
  const TensorView workspace = in.optional_tensor("workspace");
  attention(tensors, options, workspace, current_stream(tensors.q.device));
}

std::size_t single_workspace_bytes(Arguments& in) {
  const AttentionTensors tensors = read_tensors(in);
  const AttentionOptions options = read_options(in);
  return attention_workspace_size(attn::check_single(in.check(), tensors, options).spec).preferred;
}

ffi::Array<ffi::Any> describe_kernel(const KernelSource& source) {
  const ffi::Function compile = closure("compile", [source](Arguments& /*in*/) {
    const CompiledKernel compiled = fetch_cubin(source);
    return ffi::Array<ffi::Any>{compiled.log, compiled.from_cache};
  });
  return {source.entry, source.text, source.arch, source.feature_arch, compile};
}

ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits hardware = limits_of_arch(in.integer("arch"));
  const DeviceLimits limits = apply_kernel_set(hardware, std::string(in.text("kernel_set")));
  const AttentionSpec spec = attn::check_spec(in.check(), read_spec(in));
  ffi::Array<ffi::Any> found;
  for (const KernelSource& source : attn::kernel_sources(spec, limits)) {
    found.push_back(describe_kernel(source));
  }
  return found;
}

}  // namespace

PW_EXPORT(attention_plan, "attention.plan", make_plan)
PW_EXPORT(attention_plan_workspace_size, "attention.plan", workspace_size)
PW_EXPORT(attention_workspace_size, "attention.workspace_size", workspace_size)
PW_EXPORT(attention, "attention", single)
PW_EXPORT(attention_single_workspace_bytes, "attention", single_workspace_bytes)
PW_EXPORT(attention_kernels, "attention.kernels", kernels)

}  // namespace pagewarp::bindings
