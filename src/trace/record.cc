#include "trace/record.h"

#include <array>
#include <charconv>
#include <string>

#include "attention/feature_names.h"
#include "core/checks.h"
#include "trace/json.h"

namespace pagewarp::trace {
namespace {

bool& in_inner_runs() {
  thread_local bool inner = false;
  return inner;
}

const char* layout_name(KvLayout layout) { return layout == KvLayout::kHND ? "HND" : "NHD"; }

const char* form_name(attn::KvForm form) {
  if (form == attn::KvForm::kSingle) return "single";
  if (form == attn::KvForm::kRagged) return "ragged";
  return form == attn::KvForm::kPageLists ? "page_lists" : "block_table";
}

/// Whatever the locale is.
std::string json_number(float value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

std::string spec_json(const AttentionSpec& spec) {
  return JsonList()
      .text("dtype", dtype_name(spec.dtype))
      .text("kv_dtype", dtype_name(spec.kv_dtype.value_or(spec.dtype)))
      .text("out_dtype", dtype_name(spec.out_dtype.value_or(spec.dtype)))
      .count("query_heads", spec.query_heads)
      .count("kv_heads", spec.kv_heads)
      .count("head_dim", spec.head_dim)
      .count("value_dim", spec.value_dim)
      .member("page_size", spec.page_size == 0 ? "null" : std::to_string(spec.page_size))
      .count("max_requests", spec.max_requests)
      .count("max_query_tokens", spec.max_query_tokens)
      .count("max_query_len", spec.max_query_len)
      .flag("batch_invariant", spec.batch_invariant)
      .object();
}

std::string features_json(u32 features) {
  JsonList names;
  for (const auto& [bit, name] : attn::kFeatureNames) {
    if ((features & bit) != 0) names.item(json_string(name));
  }
  return names.array();
}

std::string variant_json(const AttentionVariant* variant) {
  if (variant == nullptr) return "null";
  JsonList parameters;
  for (const VariantParameter& parameter : variant->parameters) {
    parameters.item(JsonList()
                        .text("name", parameter.name)
                        .text("dtype", dtype_name(parameter.dtype))
                        .flag("is_tensor", parameter.is_tensor)
                        .object());
  }
  return JsonList()
      .text("source", variant->source)
      .flag("softmax", variant->softmax)
      .member("parameters", parameters.array())
      .object();
}

std::string batches_json(std::span<const attn::BatchIndex> batches) {
  JsonList list;
  for (const attn::BatchIndex& batch : batches) list.item(batch_json(batch));
  return list.array();
}

}  // namespace

JsonList start(const char* operation, Device device) {
  JsonList kind;
  kind.text("op", operation).text("device", device.kind == DeviceKind::kCpu ? "cpu" : "cuda");
  return kind;
}

std::string batch_json(const attn::BatchIndex& batch) {
  return JsonList()
      .text("form", form_name(batch.form))
      .count("requests", batch.requests)
      .count("page_entries", batch.page_entries)
      .object();
}

void record_attention(const AttentionSpec& spec, std::span<const attn::BatchIndex> batches,
                      const AttentionOptions& options, const attn::Problem& problem) {
  const Positions& positions = options.positions;
  JsonList kind = start(batches.size() == 1 ? "attention" : "cascade", spec.device);
  kind.member("spec", spec_json(spec))
      .count("levels", std::ssize(batches))
      .member("features", features_json(problem.features))
      .member("variant", variant_json(options.variant));
  JsonList sizes;
  sizes.member("batches", batches_json(batches))
      .count("tokens", problem.query_tokens)
      .count("kv_rows", i64{problem.cache_pages} * problem.page_slots)
      .text("layout", layout_name(options.layout))
      .flag("causal", options.causal)
      .member("window_left", options.window_left ? std::to_string(*options.window_left) : "null")
      .member("soft_cap", options.soft_cap ? json_number(*options.soft_cap) : "null")
      .flag("sinks", options.sinks.given())
      .flag("positions", positions.first_query.given() || positions.first_key.given() ||
                             positions.queries.given())
      .flag("lse", problem.lse.data != nullptr);
  write(kind.bare(), sizes.bare());
}

void record_merge(std::span<const AttentionState> states, const AttentionState& merged) {
  JsonList kind = start("merge_states", merged.out.device);
  kind.text("dtype", dtype_name(states.front().out.dtype))
      .text("out_dtype", dtype_name(merged.out.dtype))
      .count("states", std::ssize(states))
      .count("dim", merged.out.shape[2]);
  JsonList sizes;
  sizes.count("tokens", merged.out.shape[0]).count("heads", merged.out.shape[1]);
  write(kind.bare(), sizes.bare());
}

void record_append(const AppendTensors& tensors, const AppendOptions& options) {
  JsonList kind = start("append_kv", tensors.k.device);
  kind.text("dtype", dtype_name(tensors.k.dtype))
      .text("kv_dtype", dtype_name(tensors.k_cache.dtype))
      .count("head_dim", tensors.k.shape[2])
      .count("value_dim", tensors.v.shape[2])
      .flag("compute_scales", options.compute_scales);
  const TensorView& cache = tensors.k_cache;
  const int slot_axis = options.layout == KvLayout::kHND ? 2 : 1;
  JsonList sizes;
  sizes.count("tokens", tensors.k.shape[0])
      .count("kv_heads", tensors.k.shape[1])
      .member("page_size", cache.rank == 4 ? std::to_string(cache.shape[slot_axis]) : "null")
      .text("layout", layout_name(options.layout));
  write(kind.bare(), sizes.bare());
}

bool InnerRuns::active() { return in_inner_runs(); }

InnerRuns::InnerRuns() {
  if (enabled()) in_inner_runs() = true;
}

InnerRuns::~InnerRuns() {
  if (enabled()) in_inner_runs() = false;
}

}  // namespace pagewarp::trace
