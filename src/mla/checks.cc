#include "mla/checks.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>

#include "attention/check_batch.h"
#include "attention/row_axes.h"
#include "core/element.h"

namespace pagewarp::mla {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();

/// A tensor with a row for each of `q`, of its type.
attn::HeadRows check_like_q(const Checker& check, const char* name, const TensorView& tensor,
                            const TensorView& q, int channels) {
  check.tensor(name, tensor, q.device, q.dtype,
               {{"tokens", q.shape[0]}, {"heads", q.shape[1]}, {"channels", channels}});
  check.rows(name, tensor, 16);
  return attn::head_rows(tensor);
}

void add_queries(const Checker& check, const MlaTensors& tensors, bool cache_has_rope,
                 Problem& problem) {
  const TensorView& q = tensors.q;
  const bool joined = q.shape[2] == kLatentDim + kRopeDim;
  if (!joined && q.shape[2] != kLatentDim) {
    check.fail("q has shape " + shape_string(q) +
               "; a row must have 576 channels, or 512 latent ones");
  }
  if (joined && tensors.q_rope.given()) {
    check.fail("q_rope is given, but q has shape " + shape_string(q) +
               "; it goes only with rows of 512 channels");
  }
  if ((joined || tensors.q_rope.given()) != cache_has_rope) {
    check.fail(
        cache_has_rope
            ? "the cache has rotary channels and q has none; give q_rope, or 576 channels"
            : "q has rotary channels and the cache has none; give cache.rope, or 576 channels");
  }
  check.range("the token count of q", q.shape[0], 0, attn::kMaxQueryRows / q.shape[1]);
  check.rows("q", q, 16);
  problem.q = attn::head_rows(q);
  problem.query_tokens = static_cast<int>(q.shape[0]);
  problem.heads = Divisor::of(static_cast<int>(q.shape[1]));
  if (tensors.q_rope.given()) {
    problem.q_rope = check_like_q(check, "q_rope", tensors.q_rope, q, kRopeDim);
  } else if (joined && !is_empty(q)) {
    problem.q_rope = problem.q;
    problem.q_rope.data += i64{kLatentDim} * dtype_bytes(q.dtype);
  }
}

void check_output(const Checker& check, const char* name, const TensorView& output,
                  const MlaTensors& tensors) {
  check.distinct_elements(name, output);
  check.apart(name, output, "q", tensors.q);
  check.apart(name, output, "q_rope", tensors.q_rope);
  check.apart(name, output, "cache.rows", tensors.cache.rows);
  check.apart(name, output, "cache.rope", tensors.cache.rope);
}

void add_outputs(const Checker& check, const MlaTensors& tensors, Problem& problem) {
  const TensorView& q = tensors.q;
  problem.out = check_like_q(check, "out", tensors.out, q, kLatentDim);
  check_output(check, "out", tensors.out, tensors);
  if (!tensors.lse.given()) return;
  check.tensor("lse", tensors.lse, q.device, DType::kFloat32,
               {{"tokens", q.shape[0]}, {"heads", q.shape[1]}});
  check.elements("lse", tensors.lse);
  check_output(check, "lse", tensors.lse, tensors);
  check.apart("lse", tensors.lse, "out", tensors.out);
  problem.lse = attn::head_rows(tensors.lse);
}

void add_options(const Checker& check, const MlaOptions& options, Device device, Problem& problem) {
  check.positive("scale", options.scale);
  problem.scale = options.scale;
  problem.q_scale = check_factor(check, "q_scale", options.q_scale, device);
  problem.out_scale = check_factor(check, "out_scale", options.out_scale, device);
  problem.causal = options.causal;
  problem.lse_base2 = options.lse_base2;
  if (!options.sinks.given()) return;
  check.tensor("sinks", options.sinks, device, DType::kFloat32, {{"heads", problem.heads.value}});
  check.rows("sinks", options.sinks, sizeof(float));
  problem.sinks = static_cast<const float*>(options.sinks.data);
}

/// The rank, type, device and heads of `q` have been checked.
Run check_tensors(const Checker& check, const MlaTensors& tensors, const MlaOptions& options) {
  const TensorView& q = tensors.q;
  const CheckedCache cache = check_cache(check, tensors.cache, q.dtype, q.device);
  Run run{.problem = {.cache = cache.cache}, .type = element_of(q.dtype), .format = cache.format};
  add_queries(check, tensors, cache.has_rope, run.problem);
  add_outputs(check, tensors, run.problem);
  add_options(check, options, q.device, run.problem);
  return run;
}

Slots check_slots(const Checker& check, const ChosenSlots& chosen, const TensorView& q,
                  const Cache& cache) {
  const TensorView& slots = chosen.slots;
  const Axis tokens{"tokens", q.shape[0]};
  check.tensor("slots", slots, q.device, DType::kInt32, {tokens, {"count"}});
  check.range("the width of slots", slots.shape[1], 0, attn::kMaxKvLen);
  check.rows("slots", slots, sizeof(int));
  if (chosen.counts.given()) {
    check.tensor("counts", chosen.counts, q.device, DType::kInt32, {tokens});
    check.rows("counts", chosen.counts, sizeof(int));
  }
  return {
      .entries = static_cast<const int*>(slots.data),
      .stride = slots.shape[0] > 1 && slots.shape[1] > 0 ? slots.strides[0] : 0,
      .counts = chosen.counts.given() ? static_cast<const int*>(chosen.counts.data) : nullptr,
      .width = static_cast<int>(slots.shape[1]),
      .limit = static_cast<int>(lesser<i64>(i64{cache.pages} * cache.page_size.value, kMaxInt))};
}

}  // namespace

void check_device_and_heads(const Checker& check, Device device, int heads) {
  if (device.kind == DeviceKind::kCuda)
    check.range("the index of device", device.index, 0, kMaxInt);
  check.range("heads", heads, 1, kMaxHeads);
}

MlaSpec check_spec(const Checker& check, MlaSpec spec) {
  check_device_and_heads(check, spec.device, spec.heads);
  if (spec.dtype != DType::kFloat16 && spec.dtype != DType::kBFloat16) {
    check.fail_type(std::string("dtype is ") + dtype_name(spec.dtype) +
                    "; it must be float16 or bfloat16");
  }
  check.range("page_size", spec.page_size, 1, attn::kMaxPageSize);
  check.range("max_requests", spec.max_requests, 1, attn::kMaxRequests);
  check.range("max_query_tokens", spec.max_query_tokens, 1, attn::kMaxQueryRows / spec.heads);
  if (spec.max_query_len == 0) spec.max_query_len = spec.max_query_tokens;
  check.range("max_query_len", spec.max_query_len, 1, kMaxInt);
  spec.max_query_len = std::min(spec.max_query_len, spec.max_query_tokens);
  return spec;
}

attn::BatchIndex check_batch(const Checker& check, const MlaSpec& spec,
                             const TensorView& query_indptr, const KvIndex& kv) {
  return attn::check_batch(check,
                           {.device = spec.device,
                            .page_size = spec.page_size,
                            .max_requests = spec.max_requests,
                            .max_query_tokens = spec.max_query_tokens,
                            .max_query_len = spec.max_query_len},
                           query_indptr, kv);
}

Run check_run(const Checker& check, const MlaSpec& spec, const MlaTensors& tensors,
              const MlaOptions& options) {
  check.tensor("q", tensors.q, spec.device, spec.dtype,
               {{"tokens"}, {"heads", spec.heads}, {"channels"}});
  check.shape("cache.rows", tensors.cache.rows,
              {{"pages"}, {"page_size", spec.page_size}, {"width"}});
  return check_tensors(check, tensors, options);
}

SparseRun check_sparse(const Checker& check, const MlaTensors& tensors, const ChosenSlots& chosen,
                       const MlaOptions& options) {
  const TensorView& q = tensors.q;
  check.shape("q", q, {{"tokens"}, {"heads"}, {"channels"}});
  check.dtype("q", q, {DType::kFloat16, DType::kBFloat16});
  check.range("the head count of q", q.shape[1], 1, kMaxHeads);
  Run run = check_tensors(check, tensors, options);
  run.problem.causal = false;
  run.problem.slots = check_slots(check, chosen, q, run.problem.cache);
  return {run, check.status(chosen.status, q.device)};
}

}  // namespace pagewarp::mla
