// What may differ from one run of an attention plan to the next. Every option combines with every
// other. Tensors are on the plan's device.
//
// For a request with Lq queries and Lk keys, key j is at position j, and query i at position
// p = i + Lk - Lq unless `Positions` says otherwise. A score is the dot product times the scale,
// then capped, then biased. A key is visible if the causal test, the window and every mask allow
// it.
#pragma once

#include <optional>
#include <span>

#include "pagewarp/attention_variant.h"
#include "pagewarp/kv_layout.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

/// Moves requests along the sequence, for the causal test, the window, ALiBi and RoPE. All are
/// int32 and optional. Without `first_query` or `queries`, the last query stays at the last key.
struct Positions {
  TensorView first_query;  ///< [requests]
  TensorView first_key;    ///< [requests]; 0 if not given
  TensorView queries;      ///< [tokens]: each query's own, in any order, instead of `first_query`
};

/// Rotates queries and unrotated keys by their positions. Dim i pairs with dim i + head_dim / 2,
/// and turns by theta^(-2i / head_dim) / scale radians for each position.
struct Rope {
  double theta = 1e4;
  double scale = 1;
};

/// Each request's row-major [Lq, Lk] matrix, shared by all heads. True means visible.
struct CustomMask {
  /// bool, or uint8 with eight entries to a byte, lowest bit first. Rows are not padded.
  TensorView data;
  /// int32 or int64 [requests + 1]: where each request's elements of `data` start and end. A
  /// single request needs none.
  TensorView indptr;
};

/// For scoring many items after one prefix. With p = i + Lk - Lq, a query inside the prefix is
/// causal. A later one sees the prefix and the last `item_positions[p - prefix]` keys up to p.
struct ItemMask {
  TensorView prefix_lens;     ///< int32 or uint32 [requests]
  TensorView item_positions;  ///< int32 or uint16 [requests, at least Lk - prefix]
};

/// Query i sees key j if `blocks[request, i / block_queries, j / block_keys]`.
struct BlockMask {
  TensorView blocks;  ///< bool [requests or 1, query blocks, key blocks]
  int block_queries = 0;
  int block_keys = 0;
};

struct AttentionOptions {
  bool causal = false;         ///< Only keys at positions up to p are visible.
  std::optional<float> scale;  ///< Positive; 1 / sqrt(head_dim) if not given.
  KvLayout layout = KvLayout::kNHD;
  std::optional<int> window_left;  ///< Only keys at positions from p - window_left on are visible.
  std::optional<float> soft_cap;   ///< A score s becomes soft_cap * tanh(s / soft_cap).
  bool alibi = false;              ///< Adds slope * (key position - p), with the standard slopes.
  TensorView alibi_slopes;         ///< float32 [query_heads]: ALiBi with these slopes instead.
  TensorView sinks;                ///< float32 [query_heads]: adds exp(sink) to each row's sum.
  std::optional<Rope> rope;
  Positions positions;
  bool lse_base2 = false;  ///< `lse` is then the natural log-sum-exp times log2(e).

  std::optional<CustomMask> custom_mask;
  /// For speculative trees. Entry t of a query's row says whether it sees key Lk - Lq + t; earlier
  /// keys are all visible. bool [tokens, at least max_query_len], or uint8 with rows of bits.
  TensorView tree_mask;
  std::optional<ItemMask> item_mask;
  std::optional<BlockMask> block_mask;

  Scale q_scale;
  Scale k_scale;
  Scale v_scale;
  Scale out_scale;

  const AttentionVariant* variant = nullptr;
  std::span<const VariantArgument> variant_arguments;  ///< One for each of its parameters.
};

}  // namespace pagewarp
