#include "attention/check_batch.h"

#include <cstdint>
#include <limits>
#include <string>
#include <variant>

namespace pagewarp::attn {
namespace {

const int* check_index(const Checker& check, const AttentionSpec& spec, const char* name,
                       const TensorView& tensor, std::initializer_list<Axis> axes) {
  check.tensor(name, tensor, spec.device, DType::kInt32, axes);
  check.rows(name, tensor, sizeof(int));
  return static_cast<const int*>(tensor.data);
}

void require_paged(const Checker& check, const AttentionSpec& spec, const char* form) {
  if (spec.page_size != 0) return;
  check.fail(std::string("kv is ") + form + ", but the plan has no page_size; it must be ragged");
}

void add_kv(const Checker& check, const AttentionSpec& spec, const PageLists& kv,
            BatchIndex& batch) {
  require_paged(check, spec, "page lists");
  batch.form = KvForm::kPageLists;
  batch.kv_indptr =
      check_index(check, spec, "kv.indptr", kv.indptr, {{"requests + 1", batch.requests + 1}});
  batch.pages = check_index(check, spec, "kv.pages", kv.pages, {{"entries"}});
  batch.kv_lens = check_index(check, spec, "kv.last_page_len", kv.last_page_len,
                              {{"requests", batch.requests}});
  batch.page_entries = kv.pages.shape[0];
}

void add_kv(const Checker& check, const AttentionSpec& spec, const BlockTable& kv,
            BatchIndex& batch) {
  require_paged(check, spec, "a block table");
  batch.form = KvForm::kBlockTable;
  batch.pages =
      check_index(check, spec, "kv.pages", kv.pages, {{"requests", batch.requests}, {"width"}});
  batch.kv_lens =
      check_index(check, spec, "kv.kv_lens", kv.kv_lens, {{"requests", batch.requests}});
  check.range("the width of kv.pages", kv.pages.shape[1], 0, std::numeric_limits<int>::max());
  batch.page_entries = kv.pages.shape[1];
  batch.table_stride = batch.requests > 1 && batch.page_entries > 0 ? kv.pages.strides[0] : 0;
}

void add_kv(const Checker& check, const AttentionSpec& spec, const RaggedKv& kv,
            BatchIndex& batch) {
  if (spec.page_size != 0) {
    check.fail("kv is ragged, but the plan has page_size " + std::to_string(spec.page_size) +
               "; it must be page lists or a block table");
  }
  batch.form = KvForm::kRagged;
  batch.kv_indptr =
      check_index(check, spec, "kv.indptr", kv.indptr, {{"requests + 1", batch.requests + 1}});
}

BatchIndex empty_batch(const AttentionSpec& spec) {
  BatchIndex batch{};
  batch.page_size = spec.page_size;
  batch.max_query_tokens = spec.max_query_tokens;
  batch.max_query_len = spec.max_query_len;
  return batch;
}

}  // namespace

BatchIndex check_batch(const Checker& check, const AttentionSpec& spec,
                       const TensorView& query_indptr, const KvIndex& kv) {
  BatchIndex batch = empty_batch(spec);
  batch.query_indptr = check_index(check, spec, "query_indptr", query_indptr, {{"requests + 1"}});
  const std::int64_t requests = query_indptr.shape[0] - 1;
  if (requests < 0 || requests > spec.max_requests) {
    check.fail("query_indptr has shape " + shape_string(query_indptr) +
               "; it must be [requests + 1], for 0 to max_requests=" +
               std::to_string(spec.max_requests) + " requests");
  }
  batch.requests = static_cast<int>(requests);
  std::visit([&](const auto& form) { add_kv(check, spec, form, batch); }, kv);
  return batch;
}

BatchIndex single_batch(const AttentionSpec& spec, int query_len, int kv_len) {
  BatchIndex batch = empty_batch(spec);
  batch.form = KvForm::kSingle;
  batch.requests = 1;
  batch.single_query_len = query_len;
  batch.single_kv_len = kv_len;
  return batch;
}

}  // namespace pagewarp::attn
