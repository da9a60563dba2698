// Which axes of a tensor of rows count its pages, slots and heads.
#pragma once

#include "attention/kernels/problem.h"
#include "core/checks.h"
#include "pagewarp/kv_layout.h"

namespace pagewarp::attn {

struct RowAxes {
  static constexpr int kNone = -1;

  int page;
  int slot;
  int head;

  /// The axis that may have any size: the pages, or the tokens if there are none.
  [[nodiscard]] constexpr int outer() const { return page == kNone ? slot : page; }
};

/// [tokens, heads, dim], as `q` and `out` are.
constexpr RowAxes kTokenRows{RowAxes::kNone, 0, 1};

/// A `page_size` of 0 means unpaged. With one of 1, a tensor of rank 3 has no axis of slots.
constexpr RowAxes kv_axes(int page_size, int rank, KvLayout layout) {
  constexpr int kNone = RowAxes::kNone;
  const bool heads_first = layout == KvLayout::kHND;
  if (page_size == 0) return heads_first ? RowAxes{kNone, 1, 0} : kTokenRows;
  if (page_size == 1 && rank == 3) return heads_first ? RowAxes{1, kNone, 0} : RowAxes{0, kNone, 1};
  return heads_first ? RowAxes{0, 2, 1} : RowAxes{0, 1, 2};
}

/// The tensor's strides in bytes. Frameworks leave any value in a stride that no address depends
/// on, so those become 0.
inline KvRows rows_of(const TensorView& tensor, RowAxes axes) {
  const i64 bytes = is_empty(tensor) ? 0 : dtype_bytes(tensor.dtype);
  const auto stride = [&](int axis) -> i64 {
    return axis != RowAxes::kNone && tensor.shape[axis] > 1 ? tensor.strides[axis] * bytes : 0;
  };
  return {static_cast<const u8*>(tensor.data), stride(axes.page), stride(axes.slot),
          stride(axes.head)};
}

/// The rows of a checked tensor whose first axes are [tokens, heads].
inline HeadRows head_rows(const TensorView& tensor) {
  const KvRows rows = rows_of(tensor, kTokenRows);
  return {static_cast<u8*>(tensor.data), rows.slot_stride, rows.head_stride};
}

/// Dense rows of an odd multiple of 8 bytes cannot all be aligned to 16.
inline void check_row_alignment(const Checker& check, const char* name, const TensorView& tensor) {
  const std::int64_t row_bytes = tensor.shape[tensor.rank - 1] * dtype_bytes(tensor.dtype);
  check.rows(name, tensor, row_bytes % 16 == 0 ? 16 : 8);
}

}  // namespace pagewarp::attn
