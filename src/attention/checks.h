// Turns the caller's arguments into what the back ends take, or refuses them.
#pragma once

#include "attention/check_batch.h"
#include "attention/check_spec.h"
#include "attention/kernels/batch.h"
#include "attention/kernels/problem.h"
#include "core/checks.h"
#include "pagewarp/attention.h"

namespace pagewarp::attn {

/// `spec` is a result of `check_spec`, and `requests` the size of the scheduled batch.
Problem check_problem(const Checker& check, const AttentionSpec& spec,
                      const AttentionTensors& tensors, const AttentionOptions& options,
                      int requests);

/// A call of `attention`, as a plan would see it.
struct SingleRequest {
  AttentionSpec spec;
  BatchIndex batch;
  Problem problem;
};

SingleRequest check_single(const Checker& check, const AttentionTensors& tensors,
                           const AttentionOptions& options);

}  // namespace pagewarp::attn
