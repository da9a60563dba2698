// Rotary position embeddings of queries and keys, alone or with the append to a KV cache.
//
// At angle t, the pair (a, b) becomes (a cos t - b sin t, b cos t + a sin t).
#pragma once

#include <optional>

#include "pagewarp/attention_options.h"
#include "pagewarp/error.h"
#include "pagewarp/kv_cache.h"
#include "pagewarp/kv_layout.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

/// Llama 3.1 scales only the slow pairs. Let n be a pair's unscaled turns in `context` positions.
/// `Rope::scale` applies fully up to n = `low`, not at all from n = `high`, and linearly between.
struct RopeRamp {
  double low = 1;
  double high = 4;
  double context = 8192;

  friend bool operator==(const RopeRamp&, const RopeRamp&) = default;
};

/// Last axes have stride 1. `head_dim` is at most 1024, and tokens times heads at most 2^30. Lists
/// are int32 or int64.
struct RopeTensors {
  TensorView q;  ///< kFloat16, kBFloat16 or kFloat32 [tokens, query_heads, head_dim]
  TensorView k;  ///< Optional: [tokens, kv_heads, head_dim], of the type of `q`
  /// Of the shape of `q`, and of its type or an FP8 type. It may be `q` itself.
  TensorView q_out;
  TensorView k_out;      ///< Likewise for `k`. With a cache it is optional.
  TensorView positions;  ///< [tokens]
  /// Instead of `positions`: [requests + 1] and [requests]. Token `indptr[r] + n` is at position
  /// `offsets[r] + n`, and a token of no request is at 0.
  TensorView indptr;
  TensorView offsets;
  /// Optional: kFloat32 or the type of `q`, [any, rotary_dim]: each position's cosines, then its
  /// sines. A position outside it takes the nearest row, and sets kStatusBadPosition.
  TensorView cos_sin;
  TensorView status;  ///< Optional: one int32, in which faults set their bits
};

struct RopeOptions {
  /// How many leading columns turn; the others are copied. It is even, and at most 512 without
  /// `cos_sin`. 0 means the width of `cos_sin`, or else `head_dim`.
  int rotary_dim = 0;
  bool interleaved = false;  ///< Pair i is columns (2i, 2i + 1), and not (i, i + rotary_dim / 2).
  /// Without `cos_sin`, pair i turns by theta^(-2i / rotary_dim) / scale radians for each position.
  Rope rope;
  std::optional<RopeRamp> ramp;
  /// For an FP8 output, which stores real / scale and saturates. A tensor has one element.
  Scale q_out_scale;
  Scale k_out_scale;
};

/// As in AppendTensors.
struct RopeCache {
  TensorView v;
  TensorView k_cache;
  TensorView v_cache;
  TensorView slots;
  AppendOptions options;
};

/// On a GPU it only enqueues a kernel.
void apply_rope(const RopeTensors& tensors, const RopeOptions& options = {},
                Stream stream = nullptr);

/// In the same kernel, also does what `append_kv` would with `v` and the rotated `k`.
void apply_rope(const RopeTensors& tensors, const RopeCache& cache, const RopeOptions& options = {},
                Stream stream = nullptr);

}  // namespace pagewarp
