// What a trace says about each call. Callers test `enabled()` first, and pass checked arguments.
// No element of a tensor is ever read.
#pragma once

#include <span>

#include "attention/kernels/batch.h"
#include "attention/kernels/problem.h"
#include "pagewarp/attention.h"
#include "pagewarp/kv_cache.h"
#include "pagewarp/merge.h"
#include "trace/file.h"

namespace pagewarp::trace {

/// `batches` has one entry, or one for each level of a cascade.
void record_attention(const AttentionSpec& spec, std::span<const attn::BatchIndex> batches,
                      const AttentionOptions& options, const attn::Problem& problem);

void record_merge(std::span<const AttentionState> states, const AttentionState& merged);

void record_append(const AppendTensors& tensors, const AppendOptions& options);

/// While one lives, its thread's attention runs are steps of a call that has its own record.
class InnerRuns {
 public:
  InnerRuns();
  InnerRuns(const InnerRuns&) = delete;
  InnerRuns& operator=(const InnerRuns&) = delete;
  ~InnerRuns();
};

}  // namespace pagewarp::trace
