// Writing new keys and values into a cache, quantising them on the way.
#pragma once

#include "pagewarp/error.h"
#include "pagewarp/kv_layout.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

/// Head sizes are multiples of 8, up to 1024. The last axis of keys and values has stride 1, and
/// each row starts on a multiple of 16 bytes, or of 8 where that is all that divides its size.
struct AppendTensors {
  /// [tokens, kv_heads, head_dim], of the cache's type, or 16-bit floats for an FP8 cache
  TensorView k;
  TensorView v;  ///< [tokens, kv_heads, value_dim], of the type of `k`
  /// NHD: [pages, page_size, kv_heads, head_dim]; unpaged: without the first axis.
  /// kFloat16, kBFloat16 or an FP8 type.
  TensorView k_cache;
  TensorView v_cache;  ///< The shape and type of `k_cache` but for `value_dim`
  /// int32 or int64 [tokens]: page * page_size + offset, each at most once. A token is skipped if
  /// its slot is negative or past the cache.
  TensorView slots;
  /// Optional: one int32, in which a slot past the cache sets kStatusBadPageId.
  TensorView status;
};

struct AppendOptions {
  KvLayout layout = KvLayout::kNHD;  ///< Of the cache and its scales.
  /// Only for quantising. They are the cache's scales, as attention takes them: one for each token
  /// is found by the token's slot.
  Scale k_scale;
  Scale v_scale;
  /// Sets the scale of each new (token, head) so that its largest element just fits. Both scales
  /// must then be tensors with an entry for each row of the cache.
  bool compute_scales = false;
};

/// Stores k / k_scale and v / v_scale, saturating in FP8. On a GPU it only enqueues a kernel.
void append_kv(const AppendTensors& tensors, const AppendOptions& options = {},
               Stream stream = nullptr);

}  // namespace pagewarp
