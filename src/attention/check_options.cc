#include "attention/check_options.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "attention/check_scale.h"
#include "attention/rope_turns.h"

namespace pagewarp::attn {
namespace {

/// Null if the tensor is not given.
const float* check_head_values(const Checker& check, const AttentionSpec& spec, const char* name,
                               const TensorView& tensor) {
  if (!tensor.given()) return nullptr;
  check.tensor(name, tensor, spec.device, DType::kFloat32, {{"query_heads", spec.query_heads}});
  check.rows(name, tensor, sizeof(float));
  return static_cast<const float*>(tensor.data);
}

}  // namespace

Visibility check_visibility(const Checker& check, bool causal, std::optional<int> window_left) {
  const int window = window_left.value_or(kNoWindow);
  if (window < 0) {
    check.fail("window_left is " + std::to_string(window) +
               "; it must be 0 or more, or be left out for no window");
  }
  return {.causal = causal, .window_left = std::min(window, kNoWindow)};
}

void add_score_options(const Checker& check, const AttentionSpec& spec,
                       const AttentionOptions& options, Problem& problem) {
  problem.scale =
      options.scale ? *options.scale : static_cast<float>(1.0 / std::sqrt(spec.head_dim));
  check.positive("scale", problem.scale);
  problem.lse_base2 = options.lse_base2;
  if (options.soft_cap) {
    check.positive("soft_cap", *options.soft_cap);
    problem.soft_cap = *options.soft_cap;
    problem.features |= kSoftCap;
  }
  problem.alibi_slopes = check_head_values(check, spec, "alibi_slopes", options.alibi_slopes);
  if (options.alibi || problem.alibi_slopes != nullptr) problem.features |= kAlibi;
  problem.sinks = check_head_values(check, spec, "sinks", options.sinks);
  if (options.rope) {
    // Within the range of a float, no frequency overflows a double.
    check.positive("rope.theta", static_cast<float>(options.rope->theta));
    check.positive("rope.scale", static_cast<float>(options.rope->scale));
    problem.rope = rope_turns(*options.rope, spec.head_dim);
    problem.features |= kRope;
  }
}

void add_scales(const Checker& check, const AttentionSpec& spec, const AttentionTensors& tensors,
                const AttentionOptions& options, Problem& problem) {
  const RowAxes axes = kv_axes(spec.page_size, tensors.k.rank, options.layout);
  problem.q_scale = check_scale(check, "q_scale", options.q_scale, tensors.q, kTokenRows);
  problem.k_scale = check_scale(check, "k_scale", options.k_scale, tensors.k, axes);
  problem.v_scale = check_scale(check, "v_scale", options.v_scale, tensors.v, axes);
  problem.out_scale = check_scale(check, "out_scale", options.out_scale, tensors.out, kTokenRows);
  if (varies_by_token(problem.k_scale)) problem.features |= kKeyScales;
  if (varies_by_token(problem.v_scale)) problem.features |= kValueScales;
}

}  // namespace pagewarp::attn
