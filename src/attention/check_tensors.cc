#include "attention/check_tensors.h"

#include <cstdint>

#include "attention/row_axes.h"

namespace pagewarp::attn {
namespace {

/// What a row of a tensor holds.
struct RowFormat {
  DType dtype;
  Axis axis;
};

HeadRows check_head_rows(const Checker& check, const AttentionSpec& spec, const char* name,
                         const TensorView& tensor, std::int64_t tokens, RowFormat row) {
  check.tensor(name, tensor, spec.device, row.dtype,
               {{"tokens", tokens}, {"query_heads", spec.query_heads}, row.axis});
  check_row_alignment(check, name, tensor);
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

KvRows check_kv_rows(const Checker& check, const AttentionSpec& spec, const char* name,
                     const TensorView& tensor, RowAxes axes, std::int64_t outer_size,
                     RowFormat row) {
  const Axis outer{spec.page_size == 0 ? "kv_tokens" : "pages", outer_size};
  const Axis slots{"page_size", spec.page_size};
  const Axis heads{"kv_heads", spec.kv_heads};
  const auto require = [&](std::initializer_list<Axis> shape) {
    check.tensor(name, tensor, spec.device, row.dtype, shape);
  };
  if (axes.page == RowAxes::kNone || axes.slot == RowAxes::kNone) {
    axes.head == 0 ? require({heads, outer, row.axis}) : require({outer, heads, row.axis});
  } else {
    axes.head == 1 ? require({outer, heads, slots, row.axis})
                   : require({outer, slots, heads, row.axis});
  }
  check_row_alignment(check, name, tensor);
  return rows_of(tensor, axes);
}

}  // namespace

void add_tensors(const Checker& check, const AttentionSpec& spec, const AttentionTensors& tensors,
                 KvLayout layout, Problem& problem) {
  const Axis key_axis{"head_dim", spec.head_dim};
  const Axis value_axis{"value_dim", spec.value_dim};
  problem.q = check_head_rows(check, spec, "q", tensors.q, Axis::kAnySize, {spec.dtype, key_axis});
  const std::int64_t tokens = tensors.q.shape[0];
  check.range("the token count of q", tokens, 0, kMaxQueryRows / spec.query_heads);
  problem.query_tokens = static_cast<int>(tokens);

  const RowAxes axes = kv_axes(spec.page_size, tensors.k.rank, layout);
  const bool paged = spec.page_size != 0;
  const DType kv_dtype = spec.kv_dtype.value_or(spec.dtype);
  problem.k =
      check_kv_rows(check, spec, "k", tensors.k, axes, Axis::kAnySize, {kv_dtype, key_axis});
  const std::int64_t outer_size = tensors.k.shape[axes.outer()];
  check.range(paged ? "the page count of k" : "the token count of k", outer_size, 0, kMaxKvLen);
  problem.v = check_kv_rows(check, spec, "v", tensors.v, axes, outer_size, {kv_dtype, value_axis});
  problem.cache_pages = paged ? static_cast<int>(outer_size) : 1;
  problem.page_slots = paged ? spec.page_size : static_cast<int>(outer_size);

  const DType out_dtype = spec.out_dtype.value_or(spec.dtype);
  problem.out = check_head_rows(check, spec, "out", tensors.out, tokens, {out_dtype, value_axis});
  check_output(check, "out", tensors.out, tensors);
  problem.lse = check_lse(check, spec, tensors);

  problem.kv_heads = spec.kv_heads;
  problem.group = Divisor::of(spec.query_heads / spec.kv_heads);
}

}  // namespace pagewarp::attn
