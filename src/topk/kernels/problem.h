// One call of top-k, as the kernel and the CPU see it once it has been checked.
#pragma once

#include "attention/kernels/batch.h"
#include "device/types.h"

namespace pagewarp::topk {

constexpr int kMaxColumns = 1 << 28;
constexpr int kMaxK = 1 << 28;
constexpr int kMaxInt = 0x7FFFFFFF;

constexpr int kMaxThreads = 512;
constexpr int kKeysPerThread = 16;

// A long row's threshold is the score of a sample at the rank that stands for k, plus kDeviations
// standard deviations, plus kSpareRanks. Independent scores then very seldom leave too few.
constexpr int kLeastSample = 4096;
constexpr float kDeviations = 4.5F;
constexpr int kSpareRanks = 4;

struct Config {
  Element type;
  int ring_bytes;  ///< Of each warp.
  bool long_rows;  ///< Whether it takes rows that do not fit in registers.
  bool clustered;  ///< Whether several blocks, of kMaxThreads, may take each of those.
};

/// Byte offsets in the shared memory of a block. Rows that fit in its registers need `held_bytes`,
/// and pass through the memory from `picks` on. A sample passes through that of the candidates,
/// and a cluster's mail through that of the picks.
struct SharedLayout {
  static constexpr int kSums = 0;
  static constexpr int kCounters = 256;
  static constexpr int kMailBarriers = 512;
  static constexpr int kFixedBytes = 1024;  ///< All the rest is in proportion to the threads.
  static constexpr int kSearch = kFixedBytes - 32;

  int threads;

  [[nodiscard]] constexpr int capacity() const { return kKeysPerThread * threads; }
  [[nodiscard]] constexpr int picks() const { return kFixedBytes + (16 * threads); }
  [[nodiscard]] constexpr int held_bytes() const { return picks() + (4 * capacity()); }
  [[nodiscard]] constexpr int chunks() const { return picks() + (2 * capacity()); }
  [[nodiscard]] constexpr int candidates() const { return chunks() + (16 * threads); }
  [[nodiscard]] constexpr int rings() const { return candidates() + (8 * capacity()); }
  [[nodiscard]] constexpr int streamed_bytes(int ring_bytes) const {
    return rings() + (threads / 32 * ring_bytes);
  }
};

/// A matrix whose last axis has stride 1. `data` is null if it is not given.
struct Matrix {
  u8* data;
  i64 stride_bytes;

  template <class T>
  [[nodiscard]] constexpr T* row(int index) const {
    return reinterpret_cast<T*>(data + (index * stride_bytes));
  }
};

/// The scores of a row that lie inside the matrix.
struct RowSpan {
  int column;
  int length;
  int first_pick;  ///< What the pick of `column` is.
  bool was_cut;
};

/// What turns the picks of one row into its indices.
struct RowTransform {
  int table_row;
  int shift;  ///< The row's start in the table, or its offset.
};

struct Problem {
  Matrix scores;
  Matrix indices;
  Matrix values;
  Matrix raw_indices;
  Matrix pages;
  // Each has an int for each row, or is null.
  const int* lengths;
  const int* starts;
  const int* table_rows;
  const int* shifts;
  u32* status;
  int rows;
  int columns;
  int k;
  int page_rows;
  int page_columns;
  Divisor page_size;
  int threads;        ///< Of a block: whole warps, and for long rows a power of two.
  int cluster_shift;  ///< Each row has 2 to this power blocks.
  bool has_table;
  bool wide_indices;
  bool higher_ties;

  template <class Load>
  [[nodiscard]] constexpr RowSpan span_of(int row, Load load) const {
    const i64 start = starts != nullptr ? load(starts + row) : 0;
    const i64 length =
        lengths != nullptr ? load(lengths + row) : lesser<i64>(columns - start, kMaxInt);
    const i64 begin = greater<i64>(start, 0);
    const i64 inside = lesser<i64>(start + length, columns) - begin;
    if (inside <= 0) return {0, 0, 0, length > 0};
    return {static_cast<int>(begin), static_cast<int>(inside), static_cast<int>(begin - start),
            inside < length};
  }

  template <class Load>
  [[nodiscard]] constexpr RowTransform transform_of(int row, Load load) const {
    return {table_rows != nullptr ? load(table_rows + row) : row,
            shifts != nullptr ? load(shifts + row) : 0};
  }

  /// The table's entry for a pick, or -1.
  template <class Load>
  [[nodiscard]] constexpr int page_of(RowTransform transform, int pick, Load load) const {
    const i64 entry = i64{transform.shift} + page_size.quotient(pick);
    const bool listed = static_cast<u32>(transform.table_row) < static_cast<u32>(page_rows) &&
                        static_cast<u64>(entry) < static_cast<u64>(page_columns);
    return listed ? load(pages.row<const int>(transform.table_row) + entry) : -1;
  }

  /// -1 if the page is negative, or the slot does not fit in `indices`.
  [[nodiscard]] constexpr i64 slot_of(int pick, int page) const {
    const int in_page = pick - (page_size.quotient(pick) * page_size.value);
    const i64 slot = (i64{page} * page_size.value) + in_page;
    return page < 0 || (!wide_indices && slot > kMaxInt) ? -1 : slot;
  }
};

}  // namespace pagewarp::topk
