// Merging of attention states: the results of the same queries over disjoint sets of keys.
#pragma once

#include <span>

#include "pagewarp/error.h"
#include "pagewarp/kv_layout.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

/// The last axis of `out` has stride 1 and a size that is a multiple of 8, up to 1024. Each of its
/// rows starts on a multiple of 16 bytes, or of 8 in FP8.
struct AttentionState {
  TensorView out;  ///< [tokens, heads, dim]
  TensorView lse;  ///< float32 [tokens, heads], the log-sum-exp; -inf if the row is empty
};

/// Merges 2 to 8 states of one shape and one type (kFloat16, kBFloat16 or kFloat32), in their
/// order. An empty row adds nothing, whatever its `out` holds; if all are empty, the result is
/// zeros and -inf. On a GPU it only enqueues a kernel.
///
/// `merged.out` may also be FP8, and `merged.lse` is optional. Each may be the very tensor of one
/// of the states, and must not overlap one otherwise. Every log-sum-exp is natural, or in base 2 if
/// `lse_base2`.
void merge_states(std::span<const AttentionState> states, const AttentionState& merged,
                  const Scale& out_scale = {}, bool lse_base2 = false, Stream stream = nullptr);

}  // namespace pagewarp
