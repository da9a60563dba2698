// The key of one specialisation of an attention kernel, and the sizes that follow from it.
// The host launches with these sizes, and the kernel lays out its memory by them.
#pragma once

#include "attention/kernels/features.h"
#include "device/types.h"

namespace pagewarp::attn {

enum class KernelKind : int { kWideHopper, kWidePortable, kNarrow };

/// A row is one query token of one query head. Requests of up to this many rows for each KV head
/// go to the narrow kernel.
constexpr int kNarrowRows = 16;

/// A batch-invariant plan takes a row's keys in segments of this many, counted from the first key.
/// Each is computed afresh, and they are merged one by one, whether one block has them or many.
constexpr int kSegmentKeys = 4096;

/// A row of a partial result is its unnormalised output, its RowTotal, and padding that spreads
/// rows over the banks of shared memory.
constexpr int partial_row_floats(int value_dim) { return round_up(value_dim, 32) + 8; }

/// How keys, or values, get from the cache to the tensor cores.
struct Route {
  Element stored;
  Element operand;
  int dim;
  bool scaled;
  bool rotated;

  /// Whether rows land in a buffer of their own, to be widened from there.
  [[nodiscard]] constexpr bool staged() const { return stored != operand; }
  [[nodiscard]] constexpr bool converted() const { return staged() || scaled || rotated; }

  /// Whether TMA can load it. Scales and rotations need each row's place, which boxes skip.
  [[nodiscard]] constexpr bool boxes() const { return !scaled && !rotated; }

  [[nodiscard]] constexpr int operand_bytes(int rows) const {
    return rows * round_up(dim * element_bytes(operand), 128);
  }
  [[nodiscard]] constexpr int stored_bytes(int rows) const {
    return rows * round_up(dim * element_bytes(stored), 128);
  }

  /// For a kernel that keeps several tiles of operands, and converts one at a time.
  [[nodiscard]] constexpr int bytes_with_operand_ring(int rows, int stages) const {
    return (stages * operand_bytes(rows)) + (staged() ? stored_bytes(rows) : 0);
  }
  /// For a kernel that keeps several tiles as they are stored.
  [[nodiscard]] constexpr int bytes_with_stored_ring(int rows, int stages) const {
    return (stages * stored_bytes(rows)) + (staged() ? operand_bytes(rows) : 0);
  }
};

struct KernelConfig {
  KernelKind kind;
  Element query_type;
  Element kv_type;
  Element out_type;
  int head_dim;
  int value_dim;
  u32 features;
  bool segmented;  ///< For a batch-invariant plan.
  int math_warps;
  int fragments;  ///< Groups of 16 rows in a math warp.
  int tile_keys;
  int kv_stages;
  int query_stages;
  int blocks_per_sm;
  bool query_in_registers;

  friend constexpr bool operator==(const KernelConfig&, const KernelConfig&) = default;

  [[nodiscard]] constexpr bool has(u32 any_of) const { return (features & any_of) != 0; }

  /// The 16-bit type that FP8 is widened to. Scaled or rotated FP8 may be too large for fp16.
  [[nodiscard]] constexpr Element wide_type() const {
    if (!is_fp8(query_type)) return query_type;
    if (!is_fp8(kv_type)) return kv_type;
    return has(kRope | kKeyScales | kValueScales) ? Element::kBF16 : Element::kF16;
  }

  [[nodiscard]] constexpr Route keys() const {
    const bool as_stored =
        kind == KernelKind::kWideHopper && query_type == kv_type && !has(kRope | kKeyScales);
    return {kv_type, as_stored ? kv_type : wide_type(), head_dim, has(kKeyScales), has(kRope)};
  }

  /// Weights are never rounded to FP8. FP8 values become fp16 if they can, which is the cheapest.
  [[nodiscard]] constexpr Route values() const {
    const bool to_f16 = is_fp8(kv_type) && !has(kValueScales | kVariant);
    return {kv_type, to_f16 ? Element::kF16 : wide_type(), value_dim, has(kValueScales), false};
  }

  [[nodiscard]] constexpr Route queries() const {
    return {query_type, keys().operand, head_dim, false, has(kRope)};
  }

  [[nodiscard]] constexpr int threads() const {
    return (math_warps * 32) + (kind == KernelKind::kWideHopper ? 128 : 0);
  }

  /// On Hopper, how many of the four loading warps fill each tile.
  [[nodiscard]] constexpr int warps_per_ring() const { return values().staged() ? 4 : 2; }

  /// On Hopper, the keys that one warp's TMA boxes cover. A warp that widens rows loads its own.
  [[nodiscard]] constexpr int box_span() const {
    return values().staged() ? tile_keys / warps_per_ring() : tile_keys;
  }

  /// Rows of a work item, for each KV head.
  [[nodiscard]] constexpr int tile_rows() const {
    return kind == KernelKind::kNarrow ? kNarrowRows : math_warps * fragments * 16;
  }

  [[nodiscard]] constexpr int shared_bytes() const {
    if (kind == KernelKind::kNarrow) {
      return math_warps * ((query_in_registers ? 0 : queries().operand_bytes(kNarrowRows)) +
                           keys().bytes_with_stored_ring(tile_keys, kv_stages) +
                           values().bytes_with_stored_ring(tile_keys, kv_stages));
    }
    const int barriers_and_tasks = kind == KernelKind::kWideHopper ? 1024 : 0;
    return (query_stages * queries().operand_bytes(tile_rows())) +
           keys().bytes_with_operand_ring(tile_keys, kv_stages) +
           values().bytes_with_operand_ring(tile_keys, kv_stages) + barriers_and_tasks;
  }
};

}  // namespace pagewarp::attn
