// pagewarp/attention.h through the FFI. python/pagewarp/_attention.py passes the same arguments.
#include "pagewarp/attention.h"

#include <tvm/ffi/container/array.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "attention/checks.h"
#include "attention/cuda.h"
#include "export.h"
#include "options.h"
#include "runtime/compile.h"
#include "spec.h"
#include "variant.h"

namespace pagewarp::bindings {
namespace {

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
    const ScheduleHints hints{.causal = in.flag("causal"),
                              .window_left = in.optional_integer("window_left")};
    const std::scoped_lock lock(shared->mutex);
    shared->plan.schedule(query_indptr, kv, hints, current_stream(query_indptr.device));
  });
}

ffi::Function bind_run(const std::shared_ptr<SharedPlan>& shared) {
  return closure("attention.run", [shared](Arguments& in) {
    const AttentionTensors tensors = read_tensors(in);
    const RunOptions options(in);
    const std::scoped_lock lock(shared->mutex);
    shared->plan.run(tensors, options.get(), current_stream(tensors.q.device));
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

/// Returns the plan's methods, which own it together, then the row size and type of its output.
ffi::Array<ffi::Any> make_plan(Arguments& in) {
  const AttentionSpec spec = attn::check_spec(in.check(), read_spec(in));
  const auto shared = std::make_shared<SharedPlan>(spec, in.optional_tensor("workspace"));
  return {bind_schedule<read_page_lists>(shared),
          bind_schedule<read_block_table>(shared),
          bind_schedule<read_ragged>(shared),
          bind_run(shared),
          bind_take_status(shared),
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

ffi::Array<ffi::Any> describe_kernel(const KernelSource& source) {
  const ffi::Function compile = closure("compile", [source](Arguments& /*in*/) {
    const CompiledKernel compiled = fetch_cubin(source);
    return ffi::Array<ffi::Any>{compiled.log, compiled.from_cache};
  });
  return {source.entry, source.text, source.arch, source.feature_arch, compile};
}

/// Takes all the remaining arguments.
u32 read_features(Arguments& in) {
  static const std::map<std::string, attn::Feature> kFeatures = {
      {"soft_cap", attn::kSoftCap},
      {"alibi", attn::kAlibi},
      {"rope", attn::kRope},
      {"key_scales", attn::kKeyScales},
      {"value_scales", attn::kValueScales},
      {"custom_mask", attn::kCustomMask},
      {"tree_mask", attn::kTreeMask},
      {"item_mask", attn::kItemMask},
      {"block_mask", attn::kBlockMask}};
  u32 features = 0;
  while (!in.at_end()) {
    const std::string name = in.text("a feature");
    const auto found = kFeatures.find(name);
    if (found == kFeatures.end()) in.check().fail("'" + name + "' is not a feature");
    features |= found->second;
  }
  return features;
}

ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits hardware = limits_of_arch(in.integer("arch"));
  const DeviceLimits limits = apply_kernel_set(hardware, std::string(in.text("kernel_set")));
  const AttentionSpec spec = attn::check_spec(in.check(), read_spec(in));
  const AttentionVariant* variant = read_variant(in);
  const u32 features = read_features(in) | (variant != nullptr ? attn::kVariant : 0U);
  ffi::Array<ffi::Any> found;
  for (const KernelSource& source : attn::kernel_sources(spec, limits, features, variant)) {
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
