// The key of one specialisation of an attention kernel, and the sizes that follow from it.
// The host launches with these sizes, and the kernel lays out its memory by them.
#pragma once

#include "device/types.h"

namespace pagewarp::attn {

enum class KernelKind : int { kWideHopper, kWidePortable, kNarrow };

/// A row is one query token of one query head. Requests of up to this many rows for each KV head
/// go to the narrow kernel.
constexpr int kNarrowRows = 16;

/// A row of a partial result is its unnormalised output, then its RowTotal, then padding that
/// spreads rows over the banks of shared memory.
constexpr int partial_row_floats(int value_dim) { return value_dim + 8; }

struct KernelConfig {
  KernelKind kind;
  Element type;
  int head_dim;
  int value_dim;
  int math_warps;
  int fragments;  ///< Groups of 16 rows in a math warp.
  int tile_keys;
  int key_stages;
  int value_stages;
  int query_stages;
  int blocks_per_sm;
  bool query_in_registers;

  friend constexpr bool operator==(const KernelConfig&, const KernelConfig&) = default;

  [[nodiscard]] constexpr int threads() const {
    return (math_warps * 32) + (kind == KernelKind::kWideHopper ? 128 : 0);
  }

  /// Rows of a work item, for each KV head.
  [[nodiscard]] constexpr int tile_rows() const {
    return kind == KernelKind::kNarrow ? kNarrowRows : math_warps * fragments * 16;
  }

  [[nodiscard]] constexpr int tile_bytes(int rows, int dim) const {
    return rows * round_up(dim * element_bytes(type), 128);
  }

  [[nodiscard]] constexpr int kv_bytes() const {
    return (key_stages * tile_bytes(tile_keys, head_dim)) +
           (value_stages * tile_bytes(tile_keys, value_dim));
  }

  [[nodiscard]] constexpr int shared_bytes() const {
    if (kind == KernelKind::kNarrow) return math_warps * kv_bytes();
    const int barriers =
        kind == KernelKind::kWideHopper ? 16 * (query_stages + key_stages + value_stages) : 0;
    return (query_stages * tile_bytes(tile_rows(), head_dim)) + kv_bytes() + barriers;
  }
};

}  // namespace pagewarp::attn
