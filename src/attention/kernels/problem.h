// One run of attention, as every back end sees it once the arguments have been checked.
#pragma once

#include "attention/kernels/batch.h"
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
  float scale;
  Visibility visibility;

  /// Empties the ranges of a scheduled request that reach outside this run's tensors.
  [[nodiscard]] constexpr Request bound(Request request, u32& faults) const {
    if (request.query_len > query_tokens - request.query_start) {
      faults |= kBadQueryRange;
      request.query_len = 0;
    }
    if (request.pages == nullptr && request.kv_len > page_slots - request.kv_start) {
      faults |= kBadKvLength;
      request.kv_len = 0;
    }
    return request;
  }
};

}  // namespace pagewarp::attn
