#include "attention/checks.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <sstream>
#include <string>
#include <variant>

namespace pagewarp::attn {
namespace {

constexpr int kRowAlignmentBytes = 16;
constexpr int kMinHeadDim = 32;
constexpr int kMaxHeadDim = 256;
constexpr int kHeadDimStep = 8;
constexpr int kMaxInt = std::numeric_limits<int>::max();

bool is_16_bit_float(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

bool is_head_dim(std::int64_t size) {
  return size >= kMinHeadDim && size <= kMaxHeadDim && size % kHeadDimStep == 0;
}

std::string head_dim_rule() {
  return "a multiple of " + std::to_string(kHeadDimStep) + " from " + std::to_string(kMinHeadDim) +
         " to " + std::to_string(kMaxHeadDim);
}

/// Frameworks leave any value in a stride that no address depends on.
i64 stride_bytes(const TensorView& tensor, int axis, int element_bytes) {
  return tensor.shape[axis] > 1 ? tensor.strides[axis] * element_bytes : 0;
}

// ---- Index tensors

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
  check.range("the width of kv.pages", kv.pages.shape[1], 0, kMaxInt);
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

// ---- Queries and outputs

HeadRows head_rows(const TensorView& tensor) {
  auto* data = static_cast<u8*>(tensor.data);
  if (is_empty(tensor)) return {data, 0, 0};
  const int bytes = dtype_bytes(tensor.dtype);
  return {data, stride_bytes(tensor, 0, bytes), stride_bytes(tensor, 1, bytes)};
}

HeadRows check_head_rows(const Checker& check, const AttentionSpec& spec, const char* name,
                         const TensorView& tensor, std::int64_t tokens) {
  check.tensor(
      name, tensor, spec.device, spec.dtype,
      {{"tokens", tokens}, {"query_heads", spec.query_heads}, {"head_dim", spec.head_dim}});
  check.rows(name, tensor, kRowAlignmentBytes);
  return head_rows(tensor);
}

void check_output(const Checker& check, const char* name, const TensorView& output,
                  const AttentionTensors& tensors) {
  check.distinct_elements(name, output);
  check.apart(name, output, "q", tensors.q);
  check.apart(name, output, "k", tensors.k);
  check.apart(name, output, "v", tensors.v);
}

HeadRows check_lse(const Checker& check, const AttentionSpec& spec,
                   const AttentionTensors& tensors) {
  const TensorView& lse = tensors.lse;
  if (!lse.given()) return {};
  check.tensor("lse", lse, spec.device, DType::kFloat32,
               {{"tokens", tensors.q.shape[0]}, {"query_heads", spec.query_heads}});
  check.elements("lse", lse);
  check_output(check, "lse", lse, tensors);
  check.apart("lse", lse, "out", tensors.out);
  return head_rows(lse);
}

// ---- Keys and values

/// Where the axes of `k` and `v` are. `outer` counts pages, or the rows of unpaged KV.
struct KvAxes {
  static constexpr int kNone = -1;

  int outer;
  int slot;
  int head;
};

KvAxes kv_axes(const AttentionSpec& spec, const TensorView& k, KvLayout layout) {
  const bool heads_first = layout == KvLayout::kHND;
  if (spec.page_size == 0 || (spec.page_size == 1 && k.rank == 3)) {
    return heads_first ? KvAxes{1, KvAxes::kNone, 0} : KvAxes{0, KvAxes::kNone, 1};
  }
  return heads_first ? KvAxes{0, 2, 1} : KvAxes{0, 1, 2};
}

void check_kv_shape(const Checker& check, const AttentionSpec& spec, const char* name,
                    const TensorView& tensor, KvAxes axes, std::int64_t outer_size) {
  const Axis outer{spec.page_size == 0 ? "kv_tokens" : "pages", outer_size};
  const Axis slots{"page_size", spec.page_size};
  const Axis heads{"kv_heads", spec.kv_heads};
  const Axis row{"head_dim", spec.head_dim};
  const auto require = [&](std::initializer_list<Axis> shape) {
    check.tensor(name, tensor, spec.device, spec.dtype, shape);
  };
  if (axes.slot == KvAxes::kNone) {
    axes.head == 0 ? require({heads, outer, row}) : require({outer, heads, row});
  } else {
    axes.head == 1 ? require({outer, heads, slots, row}) : require({outer, slots, heads, row});
  }
}

KvRows check_kv_rows(const Checker& check, const AttentionSpec& spec, const char* name,
                     const TensorView& tensor, KvAxes axes, std::int64_t outer_size) {
  check_kv_shape(check, spec, name, tensor, axes, outer_size);
  check.rows(name, tensor, kRowAlignmentBytes);
  KvRows rows{static_cast<const u8*>(tensor.data), 0, 0, 0};
  if (is_empty(tensor)) return rows;
  const int bytes = dtype_bytes(tensor.dtype);
  (spec.page_size == 0 ? rows.slot_stride : rows.page_stride) =
      stride_bytes(tensor, axes.outer, bytes);
  if (axes.slot != KvAxes::kNone) rows.slot_stride = stride_bytes(tensor, axes.slot, bytes);
  rows.head_stride = stride_bytes(tensor, axes.head, bytes);
  return rows;
}

// ---- Options

float check_scale(const Checker& check, const AttentionSpec& spec, std::optional<float> scale) {
  if (!scale) return static_cast<float>(1.0 / std::sqrt(spec.head_dim));
  if (!(std::isfinite(*scale) && *scale > 0)) {
    std::ostringstream value;
    value << *scale;
    check.fail("scale is " + value.str() + "; it must be positive and finite in float32");
  }
  return *scale;
}

/// The spec that `q` and `k` imply. Its refusals name those tensors, as the caller gave no spec.
AttentionSpec spec_of(const Checker& check, const TensorView& q, const TensorView& k,
                      KvLayout layout) {
  check.shape("q", q, {{"tokens"}, {"query_heads"}, {"head_dim"}});
  const bool heads_first = layout == KvLayout::kHND;
  heads_first ? check.shape("k", k, {{"kv_heads"}, {"kv_tokens"}, {"head_dim"}})
              : check.shape("k", k, {{"kv_tokens"}, {"kv_heads"}, {"head_dim"}});
  if (!is_16_bit_float(q.dtype)) {
    check.fail_type(std::string("q has dtype ") + dtype_name(q.dtype) +
                    "; it must be float16 or bfloat16");
  }
  if (!is_head_dim(q.shape[2])) {
    check.fail("q has shape " + shape_string(q) + "; its head_dim must be " + head_dim_rule());
  }
  const std::int64_t query_heads = q.shape[1];
  const std::int64_t kv_heads = k.shape[heads_first ? 0 : 1];
  check.range("the head count of q", query_heads, 1, kMaxHeads);
  if (kv_heads == 0 || query_heads % kv_heads != 0) {
    check.fail("k has shape " + shape_string(k) + "; its kv_heads=" + std::to_string(kv_heads) +
               " must divide the query_heads=" + std::to_string(query_heads) + " of q");
  }
  check.range("the token count of q", q.shape[0], 0, kMaxQueryRows / query_heads);
  return {.device = q.device,
          .dtype = q.dtype,
          .query_heads = static_cast<int>(query_heads),
          .kv_heads = static_cast<int>(kv_heads),
          .head_dim = static_cast<int>(q.shape[2]),
          .max_query_tokens = std::max(static_cast<int>(q.shape[0]), 1)};
}

}  // namespace

AttentionSpec check_spec(const Checker& check, AttentionSpec spec) {
  if (spec.device.kind == DeviceKind::kCuda) {
    check.range("the index of device", spec.device.index, 0, kMaxInt);
  }
  if (!is_16_bit_float(spec.dtype)) {
    check.fail_type(std::string("dtype is ") + dtype_name(spec.dtype) +
                    "; it must be float16 or bfloat16");
  }
  check.range("query_heads", spec.query_heads, 1, kMaxHeads);
  check.range("kv_heads", spec.kv_heads, 1, kMaxHeads);
  if (spec.query_heads % spec.kv_heads != 0) {
    check.fail("query_heads is " + std::to_string(spec.query_heads) +
               "; it must be a multiple of kv_heads=" + std::to_string(spec.kv_heads));
  }
  if (!is_head_dim(spec.head_dim)) {
    check.fail("head_dim is " + std::to_string(spec.head_dim) + "; it must be " + head_dim_rule());
  }
  if (spec.page_size != 0) check.range("page_size", spec.page_size, 1, kMaxPageSize);
  check.range("max_requests", spec.max_requests, 1, kMaxRequests);
  check.range("max_query_tokens", spec.max_query_tokens, 1, kMaxQueryRows / spec.query_heads);
  if (spec.max_query_len == 0) spec.max_query_len = spec.max_query_tokens;
  check.range("max_query_len", spec.max_query_len, 1, kMaxInt);
  spec.max_query_len = std::min(spec.max_query_len, spec.max_query_tokens);
  return spec;
}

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

Problem check_problem(const Checker& check, const AttentionSpec& spec,
                      const AttentionTensors& tensors, const AttentionOptions& options) {
  Problem problem{};
  problem.q = check_head_rows(check, spec, "q", tensors.q, Axis::kAnySize);
  const std::int64_t tokens = tensors.q.shape[0];
  check.range("the token count of q", tokens, 0, kMaxQueryRows / spec.query_heads);
  problem.query_tokens = static_cast<int>(tokens);

  const KvAxes axes = kv_axes(spec, tensors.k, options.layout);
  const bool paged = spec.page_size != 0;
  problem.k = check_kv_rows(check, spec, "k", tensors.k, axes, Axis::kAnySize);
  const std::int64_t outer_size = tensors.k.shape[axes.outer];
  check.range(paged ? "the page count of k" : "the token count of k", outer_size, 0, kMaxKvLen);
  problem.v = check_kv_rows(check, spec, "v", tensors.v, axes, outer_size);
  problem.cache_pages = paged ? static_cast<int>(outer_size) : 1;
  problem.page_slots = paged ? spec.page_size : static_cast<int>(outer_size);

  problem.out = check_head_rows(check, spec, "out", tensors.out, tokens);
  check_output(check, "out", tensors.out, tensors);
  problem.lse = check_lse(check, spec, tensors);

  problem.kv_heads = spec.kv_heads;
  problem.group = Divisor::of(spec.query_heads / spec.kv_heads);
  problem.scale = check_scale(check, spec, options.scale);
  problem.visibility.causal = options.causal;
  return problem;
}

SingleRequest check_single(const Checker& check, const AttentionTensors& tensors,
                           const AttentionOptions& options) {
  const AttentionSpec spec =
      check_spec(check, spec_of(check, tensors.q, tensors.k, options.layout));
  const Problem problem = check_problem(check, spec, tensors, options);
  BatchIndex batch = empty_batch(spec);
  batch.form = KvForm::kSingle;
  batch.requests = 1;
  batch.single_query_len = problem.query_tokens;
  batch.single_kv_len = problem.page_slots;
  return {spec, batch, problem};
}

}  // namespace pagewarp::attn
