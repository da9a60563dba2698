// Turns the caller's arguments into what the back ends take, or refuses them.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/problem.h"
#include "core/checks.h"
#include "pagewarp/attention.h"

namespace pagewarp::attn {

/// Returns the spec with `max_query_len` filled in: from 1 to `max_query_tokens`.
AttentionSpec check_spec(const Checker& check, AttentionSpec spec);

/// `spec` is a result of `check_spec`, here and in `check_problem`.
BatchIndex check_batch(const Checker& check, const AttentionSpec& spec,
                       const TensorView& query_indptr, const KvIndex& kv);

Problem check_problem(const Checker& check, const AttentionSpec& spec,
                      const AttentionTensors& tensors, const AttentionOptions& options);

/// A call of `attention`, as a plan would see it.
struct SingleRequest {
  AttentionSpec spec;
  BatchIndex batch;
  Problem problem;
};

SingleRequest check_single(const Checker& check, const AttentionTensors& tensors,
                           const AttentionOptions& options);

}  // namespace pagewarp::attn
