#include "merge/checks.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "attention/check_scale.h"
#include "attention/row_axes.h"
#include "core/element.h"

namespace pagewarp::merge {
namespace {

/// The first state's `out` sets the device and the shape of every other tensor.
void check_first(const Checker& check, const TensorView& first) {
  const char* name = kOutNames[0];
  check.shape(name, first, {{"tokens"}, {"heads"}, {"dim"}});
  check.dtype(name, first, {DType::kFloat16, DType::kBFloat16, DType::kFloat32});
  const std::int64_t dim = first.shape[2];
  if (dim < kSpan || dim > kMaxDim || dim % kSpan != 0) {
    check.fail(std::string(name) + " has shape " + shape_string(first) +
               "; its dim must be a multiple of 8 from 8 to " + std::to_string(kMaxDim));
  }
  check.range("the head count of outs[0]", first.shape[1], 0, attn::kMaxQueryRows);
  check.range("the token count of outs[0]", first.shape[0], 0,
              attn::kMaxQueryRows / std::max<std::int64_t>(first.shape[1], 1));
}

attn::HeadRows check_out(const Checker& check, const char* name, const TensorView& out,
                         const TensorView& first, DType dtype) {
  check.tensor(name, out, first.device, dtype,
               {{"tokens", first.shape[0]}, {"heads", first.shape[1]}, {"dim", first.shape[2]}});
  check.rows(name, out, dtype_bytes(dtype) == 1 ? 8 : 16);
  return attn::head_rows(out);
}

attn::HeadRows check_lse(const Checker& check, const char* name, const TensorView& lse,
                         const TensorView& first) {
  check.tensor(name, lse, first.device, DType::kFloat32,
               {{"tokens", first.shape[0]}, {"heads", first.shape[1]}});
  check.elements(name, lse);
  return attn::head_rows(lse);
}

/// An output that starts where its input does must be that input, element for element.
void check_in_place(const Checker& check, const char* name, const TensorView& output,
                    const char* input_name, const TensorView& input) {
  if (output.data != input.data || is_empty(output)) return;
  const attn::HeadRows written = attn::head_rows(output);
  const attn::HeadRows read = attn::head_rows(input);
  if (output.dtype != input.dtype || written.token_stride != read.token_stride ||
      written.head_stride != read.head_stride) {
    check.fail(std::string(name) + " starts at the same address as " + input_name +
               "; to merge in place it must also have the same dtype and strides");
  }
}

StateRows check_merged(const Checker& check, std::span<const AttentionState> states,
                       const AttentionState& merged) {
  const TensorView& first = states.front().out;
  StateRows rows{.out = check_out(check, "out", merged.out, first, merged.out.dtype)};
  check.dtype(
      "out", merged.out,
      {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat8E4M3, DType::kFloat8E5M2});
  check.distinct_elements("out", merged.out);
  if (merged.lse.given()) {
    rows.lse = check_lse(check, "lse", merged.lse, first);
    check.distinct_elements("lse", merged.lse);
    check.apart("lse", merged.lse, "out", merged.out);
  }
  for (std::size_t i = 0; i < states.size(); ++i) {
    check_in_place(check, "out", merged.out, kOutNames[i], states[i].out);
    check.apart("out", merged.out, kLseNames[i], states[i].lse);
    if (!merged.lse.given()) continue;
    check_in_place(check, "lse", merged.lse, kLseNames[i], states[i].lse);
    check.apart("lse", merged.lse, kOutNames[i], states[i].out);
  }
  return rows;
}

}  // namespace

Merge check_merge(const Checker& check, std::span<const AttentionState> states,
                  const AttentionState& merged, const Scale& out_scale) {
  check.range("the number of states", std::ssize(states), 2, kMaxStates);
  const TensorView& first = states.front().out;
  check_first(check, first);

  Problem problem{};
  for (std::size_t i = 0; i < states.size(); ++i) {
    problem.states[i] = {check_out(check, kOutNames[i], states[i].out, first, first.dtype),
                         check_lse(check, kLseNames[i], states[i].lse, first)};
  }
  problem.merged = check_merged(check, states, merged);
  problem.out_scale =
      attn::check_scale(check, "out_scale", out_scale, merged.out, attn::kTokenRows);
  problem.rows = static_cast<int>(first.shape[0] * first.shape[1]);
  problem.heads = Divisor::of(std::max(static_cast<int>(first.shape[1]), 1));
  return {{.type = element_of(first.dtype),
           .out_type = element_of(merged.out.dtype),
           .states = static_cast<int>(states.size()),
           .dim = static_cast<int>(first.shape[2]),
           .partial = false},
          problem};
}

}  // namespace pagewarp::merge
