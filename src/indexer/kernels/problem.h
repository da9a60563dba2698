// The indexer's logits, as the host checks them and as the kernel and the CPU compute them.
#pragma once

#include "device/types.h"
#include "indexer/kernels/cache.h"
#include "indexer/kernels/rows.h"

namespace pagewarp::indexer {

// As in pagewarp/error.h, which device code cannot include.
inline constexpr u32 kBadPageId = 1;
inline constexpr u32 kBadKvLength = 2;

/// What the tensors fix of a kernel.
struct Form {
  bool fp4;
  bool ragged;
  int heads;
  bool narrow;  ///< Whether logits have 16 bits.

  friend constexpr bool operator==(const Form&, const Form&) = default;
};

struct Config {
  Form form;
  bool hopper;
  int tokens;  ///< Whose queries a block holds at once. A larger group takes several passes.
  int warpgroups;
  int stages;
  int blocks_per_sm;

  friend constexpr bool operator==(const Config&, const Config&) = default;

  [[nodiscard]] constexpr int warps() const { return 4 * warpgroups; }
  [[nodiscard]] constexpr int threads() const { return 32 * warps(); }

  /// Whether products are made in 16 bits.
  [[nodiscard]] constexpr bool widens() const { return form.fp4 || !hopper; }
  [[nodiscard]] constexpr int query_bytes() const { return widens() ? 2 * kChannels : kChannels; }

  /// Whether keys whose scales allow it are multiplied as int8. Queries are then held in both
  /// forms.
  [[nodiscard]] constexpr bool has_integers() const { return form.fp4 && hopper; }

  /// Keys that meet only one query are widened a tile at a time, which takes half the registers.
  [[nodiscard]] constexpr bool widens_by_tile() const { return has_integers() && tokens == 1; }

  /// Whether `Problem::streams` counts. It gains only where memory is the limit.
  [[nodiscard]] constexpr bool may_stream() const {
    return !form.fp4 && !form.ragged && !form.narrow;
  }

  [[nodiscard]] constexpr int stage_bytes() const { return kWarpKeys * data_bytes(form.fp4); }

  // Offsets in shared memory, which starts with the queries.

  [[nodiscard]] constexpr int held_heads() const { return tokens * form.heads; }
  [[nodiscard]] constexpr int integer_heads() const { return has_integers() ? held_heads() : 0; }
  [[nodiscard]] constexpr int integers_at() const { return held_heads() * query_bytes(); }
  [[nodiscard]] constexpr int keys_at() const {
    return integers_at() + (integer_heads() * kChannels);
  }
  [[nodiscard]] constexpr int scales_at() const {
    return keys_at() + (warps() * stages * stage_bytes());
  }
  [[nodiscard]] constexpr int weights_at() const {
    return scales_at() + (warps() * stages * kWarpKeys * kScaleBytes);
  }
  [[nodiscard]] constexpr int integer_weights_at() const {
    return weights_at() + (held_heads() * 4);
  }
  [[nodiscard]] constexpr int spans_at() const {
    return integer_weights_at() + (integer_heads() * 4);
  }
  [[nodiscard]] constexpr int pieces_at() const { return spans_at() + (tokens * 8); }
  [[nodiscard]] constexpr int scan_at() const { return pieces_at() + (threads() * 8); }
  [[nodiscard]] constexpr int shared_bytes() const { return scan_at() + kScanBytes; }
};

/// A tensor with an entry for each head of each query row.
template <class T>
struct PerHead {
  const T* data;
  i64 row_stride;
  i64 head_stride;

  [[nodiscard]] constexpr const T* at(int row, int head) const {
    return data + (row * row_stride) + (head * head_stride);
  }
};

struct PagedKeys {
  Cache cache;
  const int* pages;
  i64 request_stride;
  i64 page_stride;

  [[nodiscard]] constexpr const int* page_of(int request, int key) const {
    return pages + (request * request_stride) + ((key >> cache.page_shift) * page_stride);
  }
};

struct RaggedKeys {
  const u8* data;
  i64 stride;
  const u32* scales;
};

/// For each row, what `top_k` must know of it. Null unless the logits are for a selection.
struct RowNotes {
  int* origins;  ///< A paged row's request, or a ragged row's first key.
  int* lengths;
};

struct Problem {
  Rows rows;
  PerHead<u8> q;
  PerHead<u32> q_scales;
  PerHead<float> weights;
  PagedKeys paged;
  RaggedKeys ragged;

  u8* logits;
  i64 logits_stride;  ///< In bytes.
  Element logits_type;
  int columns;
  bool fill;
  bool streams;  ///< Whether logits and the keys' scales are, like the keys, the first to leave L2.
  RowNotes notes;
  u32* status;

  /// Null, or the `shares + 1` boundaries of the shares. They may hold anything.
  const Boundary* schedule;
  int shares;
};

struct LogitsArgs {
  Problem problem;
  int share_groups;  ///< With no schedule, each share is this many whole groups.
  Divisor share_blocks;
  u32 stretch;  ///< A block's part of its share, in units of 2^-31, rounded up.
};

}  // namespace pagewarp::indexer
