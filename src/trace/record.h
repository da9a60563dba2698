// What a trace says about each call. Callers test `enabled()` first, and pass checked arguments.
// No element of a tensor is ever read.
#pragma once

#include <span>
#include <string>

#include "attention/kernels/batch.h"
#include "attention/kernels/problem.h"
#include "pagewarp/attention.h"
#include "pagewarp/kv_cache.h"
#include "pagewarp/merge.h"
#include "trace/file.h"
#include "trace/json.h"

namespace pagewarp::trace {

/// The members that every call starts with.
JsonList start(const char* operation, Device device);

std::string batch_json(const attn::BatchIndex& batch);

/// `batches` has one entry, or one for each level of a cascade.
void record_attention(const AttentionSpec& spec, std::span<const attn::BatchIndex> batches,
                      const AttentionOptions& options, const attn::Problem& problem);

void record_merge(std::span<const AttentionState> states, const AttentionState& merged);

void record_append(const AppendTensors& tensors, const AppendOptions& options);

/// While one lives, its thread's top-k is a step of a call with its own record.
class InnerRuns {
 public:
  InnerRuns();
  InnerRuns(const InnerRuns&) = delete;
  InnerRuns& operator=(const InnerRuns&) = delete;
  ~InnerRuns();

  static bool active();
};

}  // namespace pagewarp::trace
