// Checks what a plan fixes.
#pragma once

#include "core/checks.h"
#include "pagewarp/attention.h"

namespace pagewarp::attn {

/// Returns the spec with `value_dim`, `kv_dtype`, `out_dtype` and `max_query_len` filled in, the
/// last from 1 to `max_query_tokens`. Every other check takes such a spec.
AttentionSpec check_spec(const Checker& check, AttentionSpec spec);

/// The checked spec that the tensors of a single request imply. Its refusals name those tensors,
/// as the caller gave no spec.
AttentionSpec spec_of(const Checker& check, const AttentionTensors& tensors, KvLayout layout);

}  // namespace pagewarp::attn
