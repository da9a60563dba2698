// One rotation of queries and keys, as the kernel and the CPU see it once it has been checked.
#pragma once

#include "attention/kernels/problem.h"
#include "device/row_lanes.h"
#include "device/span.h"
#include "device/types.h"
#include "kv_cache/kernels/problem.h"

namespace pagewarp::rope {

constexpr int kMaxHeadDim = 1024;
constexpr int kMaxComputedPairs = 256;
constexpr u32 kBadPosition = 32;

/// A lane takes a row a unit at a time: two spans, which hold eight pairs if they turn.
constexpr int kUnitColumns = 2 * kSpanColumns;

struct Config {
  Element type;
  int head_dim;
  int rotary_dim;
  bool interleaved;
  int run;  ///< The adjacent columns that every tensor can move together.
  bool table;
  Element table_type;
  Element q_out_type;
  Element k_out_type;
  int value_dim;  ///< 0 if there is no cache.
  Element cache_type;
  bool compute_scales;

  [[nodiscard]] constexpr bool appends() const { return value_dim > 0; }
  [[nodiscard]] constexpr int pairs() const { return rotary_dim / 2; }
  [[nodiscard]] constexpr int computed_pairs() const {
    return table ? 0 : round_up(pairs(), kSpanColumns);
  }

  /// `longest` is what the tensors' addresses and widths allow. No run may cross into a row's
  /// second half, its copied columns, or a table's sines.
  constexpr void fit_run(int longest) {
    run = lesser(longest, run_dividing(interleaved && !table ? rotary_dim : pairs()));
  }

  [[nodiscard]] constexpr RowLanes lanes_of(int dim, int turning) const {
    const int units = ceil_div(turning, kUnitColumns) + ceil_div(dim - turning, kUnitColumns);
    return compute_scales ? RowLanes::of(units) : RowLanes::packed(units);
  }
  [[nodiscard]] constexpr RowLanes head_lanes() const { return lanes_of(head_dim, rotary_dim); }
  [[nodiscard]] constexpr RowLanes value_lanes() const { return lanes_of(value_dim, 0); }

  friend constexpr bool operator==(const Config&, const Config&) = default;
};

struct IndexList {
  const u8* entries;
  i64 stride;  ///< In bytes.
  bool wide;   ///< Whether they are int64.

  template <class Load>
  [[nodiscard]] constexpr i64 at(int index, Load load) const {
    const u8* entry = entries + (index * stride);
    return wide ? load(reinterpret_cast<const i64*>(entry))
                : load(reinterpret_cast<const int*>(entry));
  }
};

struct Positions {
  IndexList list;    ///< Of the tokens, or the requests' offsets.
  IndexList indptr;  ///< `entries` is null if `list` is of the tokens.
  int requests;

  /// The search stays inside `indptr`, whatever that holds.
  template <class Load>
  [[nodiscard]] constexpr i64 of(int token, Load load) const {
    if (indptr.entries == nullptr) return list.at(token, load);
    if (requests == 0) return 0;
    int low = 0;
    for (int high = requests; high - low > 1;) {
      const int middle = (low + high) / 2;
      (indptr.at(middle, load) <= token ? low : high) = middle;
    }
    const i64 start = indptr.at(low, load);
    const i64 end = indptr.at(low + 1, load);
    const u64 position = static_cast<u64>(list.at(low, load)) + token - static_cast<u64>(start);
    return start <= token && token < end ? static_cast<i64>(position) : 0;
  }
};

struct Table {
  const u8* data;
  i64 stride;  ///< In bytes.
  i64 rows;    ///< At least 1.

  [[nodiscard]] constexpr bool has(i64 position) const { return position >= 0 && position < rows; }

  [[nodiscard]] constexpr const u8* nearest_row(i64 position) const {
    return data + (clamp<i64>(position, 0, rows - 1) * stride);
  }
};

/// Queries, or keys.
struct Heads {
  attn::HeadRows in;
  attn::HeadRows out;     ///< `data` is null if keys only go to the cache.
  attn::RowScales scale;  ///< The same for every row.
  int rows;               ///< Tokens times heads.
  Divisor heads;
};

struct Problem {
  Heads q;
  Heads k;
  Positions positions;
  Table table;
  u32* status;  ///< May be null.
  kv_cache::Problem cache;
};

/// Pair i is at position * turns[i] / 2^64 of a circle. The product wraps exactly, so large
/// positions lose nothing to range reduction. A kernel takes only as many as it needs.
template <int kPairs>
struct Args {
  Problem problem;
  u64 turns[kPairs];
};

/// In units of 2^-32 of a circle, from minus half of one.
constexpr int phase_of(i64 position, u64 turns) {
  return static_cast<int>((static_cast<u64>(position) * turns) >> 32);
}

constexpr double kRadiansPerPhase = 0x1p-31 * 3.141592653589793;

}  // namespace pagewarp::rope
