// One run of attention, as every back end sees it once the arguments have been checked.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/features.h"
#include "attention/kernels/masks.h"
#include "attention/kernels/visibility.h"
#include "device/types.h"

namespace pagewarp::attn {

/// A [token, head] array of rows. Strides count bytes; that of an axis of size 1 is 0.
struct HeadRows {
  u8* data;
  i64 token_stride;
  i64 head_stride;

  [[nodiscard]] constexpr u8* row(int token, int head) const {
    return data + (token * token_stride) + (head * head_stride);
  }
};

/// Keys or values as [page, slot, head] rows. Unpaged KV is one page that holds every token.
struct KvRows {
  const u8* data;
  i64 page_stride;
  i64 slot_stride;
  i64 head_stride;

  [[nodiscard]] constexpr const u8* row(int page, int slot, int head) const {
    return data + (page * page_stride) + (slot * slot_stride) + (head * head_stride);
  }
};

/// A Scale, with a stride of 0 bytes along each axis that it does not vary on. Rows of `q` and
/// `out` count as the slots of one page.
struct RowScales {
  KvRows entries;  ///< One float a row; `data` is null if there is only `value`.
  float value;

  template <class Load>
  [[nodiscard]] constexpr float of(int page, int slot, int head, Load load) const {
    if (entries.data == nullptr) return value;
    return value * load(reinterpret_cast<const float*>(entries.row(page, slot, head)));
  }
};

constexpr int kMaxHeadDim = 256;

/// A rotation's angle is position * turns[i] / 2^32 of a circle. The product wraps exactly, so
/// large positions lose nothing to range reduction.
struct RopeTurns {
  u32 turns[kMaxHeadDim / 2];
};

/// An argument of a user's variant: a tensor's address and element count, or a scalar's bits (a
/// float's in the low half) and 0.
struct VariantWords {
  u64 first;
  i64 count;
};

constexpr int kMaxVariantParameters = 8;

/// The exponent of 2 that is the standard ALiBi slope of a head.
constexpr float alibi_exponent(int head, int heads) {
  int power = 1;
  while (2 * power <= heads) power *= 2;
  const int eighths = head < power ? 8 * (head + 1) : 4 * ((2 * (head - power)) + 1);
  return -static_cast<float>(eighths) / static_cast<float>(power);
}

struct Problem {
  HeadRows q;
  HeadRows out;
  HeadRows lse;  ///< One float a row; `data` is null if it is not wanted.
  KvRows k;
  KvRows v;
  int query_tokens;  ///< Rows of `q`, `out` and `lse`.
  int cache_pages;   ///< 1 if KV is not paged.
  int page_slots;    ///< The page size, or the rows of unpaged KV.
  int kv_heads;
  Divisor group;  ///< Query heads for each KV head.
  /// How many requests the masks and positions cover. A later schedule may have more.
  int covered_requests;
  u32 features;
  float scale;
  float soft_cap;
  bool lse_base2;
  /// The stream's last kernel is of the same cascade, whose first has waited for all before it.
  bool follows_level;
  Visibility visibility;
  PositionTensors positions;
  const float* alibi_slopes;  ///< Null for the standard ones. Adjacent, like `sinks`.
  const float* sinks;         ///< May be null.
  RowScales q_scale;
  RowScales k_scale;
  RowScales v_scale;
  RowScales out_scale;
  Masks masks;
  VariantWords variant_arguments[kMaxVariantParameters];
  RopeTurns rope;

  /// Empties the ranges of scheduled request number `index` that reach outside this run's tensors.
  /// `kinds` is `features`.
  template <class Load>
  [[nodiscard]] constexpr Request bound(u32 kinds, Request request, int index, Load load,
                                        u32& faults) const {
    if (request.query_len > query_tokens - request.query_start) {
      faults |= kBadQueryRange;
      request.query_len = 0;
    }
    if (request.pages == nullptr && request.kv_len > page_slots - request.kv_start) {
      faults |= kBadKvLength;
      request.kv_len = 0;
    }
    if (request.kv_len > 0 &&
        (index >= covered_requests || !masks.fit(kinds, request, index, load))) {
      faults |= kBadMask;
      request.kv_len = 0;
    }
    return request;
  }

  /// The positions of the queries of a request that `bound` has returned.
  template <class Load>
  [[nodiscard]] constexpr QueryPositions positions_of(const Request& request, int index,
                                                      Load load) const {
    return request.kv_len > 0 ? positions.of(request, index, load) : QueryPositions{};
  }
};

}  // namespace pagewarp::attn
