#include "trace/record_deepseek.h"

#include <string>

#include "core/checks.h"
#include "trace/json.h"

namespace pagewarp::trace {
namespace {

constexpr int kFirstVersion = 2;

const char* format_name(const mla::CacheFormat& format) {
  if (format.latent_type != Element::kE4M3) return "16-bit";
  if (format.rope_type != format.latent_type) return "records";
  return format.group_scales ? "fp8_groups" : "fp8";
}

JsonList mla_kind(const char* operation, const TensorView& rows, const mla::CacheFormat& format) {
  JsonList kind = start(operation, rows.device);
  kind.text("dtype", dtype_name(rows.dtype)).text("cache", format_name(format));
  return kind;
}

JsonList mla_sizes(const mla::Problem& problem) {
  const int page_size = problem.cache.page_size.value;
  JsonList sizes;
  sizes.count("tokens", problem.query_tokens)
      .count("heads", problem.heads.value)
      .count("page_size", page_size)
      .count("kv_rows", i64{problem.cache.pages} * page_size)
      .flag("rope", problem.q_rope.data != nullptr)
      .flag("sinks", problem.sinks != nullptr)
      .flag("lse", problem.lse.data != nullptr);
  return sizes;
}

JsonList indexer_kind(const char* operation, const indexer::Logits& logits) {
  const indexer::Form& form = logits.form;
  JsonList kind = start(operation, logits.device);
  kind.flag("fp4", form.fp4)
      .count("heads", form.heads)
      .member("request_tokens", form.ragged ? "null" : std::to_string(logits.problem.rows.tokens));
  return kind;
}

JsonList indexer_sizes(const indexer::Logits& logits) {
  const indexer::Rows& rows = logits.problem.rows;
  JsonList sizes;
  sizes.count("tokens", rows.count).count("max_keys", rows.key_limit);
  if (logits.form.ragged) return sizes.member("page_size", "null").count("kv_rows", rows.key_limit);
  const indexer::Cache& cache = logits.problem.paged.cache;
  return sizes.count("page_size", cache.page_size())
      .count("kv_rows", i64{cache.pages} * cache.page_size());
}

void finish(const JsonList& kind, const JsonList& sizes) {
  write(kind.bare(), sizes.bare(), kFirstVersion);
}

}  // namespace

void record_mla(const MlaSpec& spec, const attn::BatchIndex& batch, const MlaTensors& tensors,
                const mla::Run& run) {
  finish(mla_kind("mla", tensors.q, run.format),
         mla_sizes(run.problem)
             .flag("causal", run.problem.causal)
             .count("max_requests", spec.max_requests)
             .count("max_query_tokens", spec.max_query_tokens)
             .count("max_query_len", spec.max_query_len)
             .member("batch", batch_json(batch)));
}

void record_sparse_mla(const MlaTensors& tensors, const mla::Run& run) {
  finish(mla_kind("sparse_mla", tensors.q, run.format),
         mla_sizes(run.problem).count("slots", run.problem.slots.width));
}

void record_append_mla(const TensorView& rows, const mla::CheckedCache& cache) {
  finish(mla_kind("append_mla", rows, cache.format),
         JsonList()
             .count("tokens", rows.shape[0])
             .count("page_size", cache.cache.page_size.value)
             .flag("rope", cache.has_rope));
}

void record_append_indexer(const TensorView& k, const indexer::Cache& cache) {
  finish(
      start("append_indexer", k.device).text("dtype", dtype_name(k.dtype)).flag("fp4", cache.fp4),
      JsonList().count("tokens", k.shape[0]).count("page_size", cache.page_size()));
}

void record_indexer_logits(const indexer::Logits& logits, const TensorView& out) {
  finish(indexer_kind("indexer_logits", logits),
         indexer_sizes(logits).text("out_dtype", dtype_name(out.dtype)));
}

void record_indexer_select(const indexer::Logits& logits, const TensorView& slots) {
  finish(indexer_kind("indexer_select", logits), indexer_sizes(logits).count("k", slots.shape[1]));
}

void record_indexer_schedule(const TensorView& lengths) {
  finish(start("indexer_schedule", lengths.device), JsonList().count("requests", lengths.shape[0]));
}

void record_top_k(const TopKTensors& tensors) {
  if (InnerRuns::active()) return;
  const TensorView& scores = tensors.scores;
  finish(start("top_k", scores.device).text("dtype", dtype_name(scores.dtype)),
         JsonList()
             .count("tokens", scores.shape[0])
             .count("columns", scores.shape[1])
             .count("k", tensors.indices.shape[1]));
}

}  // namespace pagewarp::trace
