// Checks the index tensors that describe a batch.
#pragma once

#include "attention/kernels/batch.h"
#include "core/checks.h"
#include "pagewarp/attention.h"

namespace pagewarp::attn {

BatchIndex check_batch(const Checker& check, const AttentionSpec& spec,
                       const TensorView& query_indptr, const KvIndex& kv);

/// One request with unpaged keys, which needs no index tensors.
BatchIndex single_batch(const AttentionSpec& spec, int query_len, int kv_len);

}  // namespace pagewarp::attn
