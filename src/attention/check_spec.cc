#include "attention/check_spec.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>

#include "attention/kernels/batch.h"
#include "attention/kernels/problem.h"

namespace pagewarp::attn {
namespace {

constexpr int kHeadDimStep = 8;
constexpr int kMaxInt = std::numeric_limits<int>::max();

bool is_16_bit(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }
bool is_8_bit(DType dtype) { return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2; }

/// A type, and the words that lead up to it in a message.
struct NamedType {
  const char* subject;
  DType dtype;

  [[nodiscard]] std::string text() const { return std::string(subject) + " " + dtype_name(dtype); }
};

void check_types(const Checker& check, NamedType query, NamedType cache, NamedType out) {
  for (const NamedType input : {query, cache}) {
    if (!is_16_bit(input.dtype) && !is_8_bit(input.dtype)) {
      check.fail_type(input.text() +
                      "; it must be float16, bfloat16, float8_e4m3fn or float8_e5m2");
    }
  }
  if (is_16_bit(query.dtype) && is_16_bit(cache.dtype) && query.dtype != cache.dtype) {
    check.fail_type(cache.text() + ", but " + query.text() + "; the two 16-bit types do not mix");
  }
  if (!is_16_bit(out.dtype) && !is_8_bit(out.dtype) && out.dtype != DType::kFloat32) {
    check.fail_type(out.text() +
                    "; it must be float16, bfloat16, float8_e4m3fn, float8_e5m2 or float32");
  }
}

bool is_head_size(std::int64_t size) {
  return size >= kHeadDimStep && size <= kMaxHeadDim && size % kHeadDimStep == 0;
}

std::string head_size_rule() {
  const std::string step = std::to_string(kHeadDimStep);
  return " must be a multiple of " + step + " from " + step + " to " + std::to_string(kMaxHeadDim);
}

void check_head_size(const Checker& check, const char* name, int size) {
  if (is_head_size(size)) return;
  check.fail(name + (" is " + std::to_string(size)) + "; it" + head_size_rule());
}

int head_size_of(const Checker& check, const char* name, const TensorView& tensor,
                 const char* axis_name) {
  if (!is_head_size(tensor.shape[2])) {
    check.fail(name + (" has shape " + shape_string(tensor)) + "; its " + axis_name +
               head_size_rule());
  }
  return static_cast<int>(tensor.shape[2]);
}

void check_unpaged_rank(const Checker& check, const char* name, const TensorView& tensor,
                        KvLayout layout, const char* last_axis) {
  layout == KvLayout::kHND ? check.shape(name, tensor, {{"kv_heads"}, {"kv_tokens"}, {last_axis}})
                           : check.shape(name, tensor, {{"kv_tokens"}, {"kv_heads"}, {last_axis}});
}

}  // namespace

AttentionSpec check_spec(const Checker& check, AttentionSpec spec) {
  if (spec.device.kind == DeviceKind::kCuda) {
    check.range("the index of device", spec.device.index, 0, kMaxInt);
  }
  spec.kv_dtype = spec.kv_dtype.value_or(spec.dtype);
  spec.out_dtype = spec.out_dtype.value_or(is_8_bit(spec.dtype) ? DType::kBFloat16 : spec.dtype);
  check_types(check, {"dtype is", spec.dtype}, {"kv_dtype is", *spec.kv_dtype},
              {"out_dtype is", *spec.out_dtype});
  check.range("query_heads", spec.query_heads, 1, kMaxHeads);
  check.range("kv_heads", spec.kv_heads, 1, kMaxHeads);
  if (spec.query_heads % spec.kv_heads != 0) {
    check.fail("query_heads is " + std::to_string(spec.query_heads) +
               "; it must be a multiple of kv_heads=" + std::to_string(spec.kv_heads));
  }
  check_head_size(check, "head_dim", spec.head_dim);
  if (spec.value_dim == 0) spec.value_dim = spec.head_dim;
  check_head_size(check, "value_dim", spec.value_dim);
  if (spec.page_size != 0) check.range("page_size", spec.page_size, 1, kMaxPageSize);
  check.range("max_requests", spec.max_requests, 1, kMaxRequests);
  check.range("max_query_tokens", spec.max_query_tokens, 1, kMaxQueryRows / spec.query_heads);
  if (spec.max_query_len == 0) spec.max_query_len = spec.max_query_tokens;
  check.range("max_query_len", spec.max_query_len, 1, kMaxInt);
  spec.max_query_len = std::min(spec.max_query_len, spec.max_query_tokens);
  return spec;
}

AttentionSpec spec_of(const Checker& check, const AttentionTensors& tensors, KvLayout layout) {
  const TensorView& q = tensors.q;
  const TensorView& k = tensors.k;
  check.shape("q", q, {{"tokens"}, {"query_heads"}, {"head_dim"}});
  check_unpaged_rank(check, "k", k, layout, "head_dim");
  check_unpaged_rank(check, "v", tensors.v, layout, "value_dim");
  check.shape("out", tensors.out, {{"tokens"}, {"query_heads"}, {"value_dim"}});
  check_types(check, {"q has dtype", q.dtype}, {"k has dtype", k.dtype},
              {"out has dtype", tensors.out.dtype});
  const std::int64_t query_heads = q.shape[1];
  const std::int64_t kv_heads = k.shape[layout == KvLayout::kHND ? 0 : 1];
  check.range("the head count of q", query_heads, 1, kMaxHeads);
  if (kv_heads == 0 || query_heads % kv_heads != 0) {
    check.fail("k has shape " + shape_string(k) + "; its kv_heads=" + std::to_string(kv_heads) +
               " must divide the query_heads=" + std::to_string(query_heads) + " of q");
  }
  check.range("the token count of q", q.shape[0], 0, kMaxQueryRows / query_heads);
  return check_spec(check, {.device = q.device,
                            .dtype = q.dtype,
                            .query_heads = static_cast<int>(query_heads),
                            .kv_heads = static_cast<int>(kv_heads),
                            .head_dim = head_size_of(check, "q", q, "head_dim"),
                            .max_query_tokens = std::max(static_cast<int>(q.shape[0]), 1),
                            .value_dim = head_size_of(check, "v", tensors.v, "value_dim"),
                            .kv_dtype = k.dtype,
                            .out_dtype = tensors.out.dtype});
}

}  // namespace pagewarp::attn
