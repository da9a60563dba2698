// The one definition of which keys a query sees. The schedule, every kernel and the CPU use it.
#pragma once

#include "attention/kernels/batch.h"
#include "device/types.h"

namespace pagewarp::attn {

/// Keys [begin, end) of a request. It is empty if end <= begin.
struct KeyRange {
  int begin;
  int end;
};

struct Visibility {
  bool causal;

  /// The keys that query `token` of the request sees. Neither end falls as `token` rises.
  [[nodiscard]] constexpr KeyRange keys_of(const Request& request, int token) const {
    const int position = token + request.kv_len - request.query_len;
    return {0, causal ? clamp(position + 1, 0, request.kv_len) : request.kv_len};
  }

  /// Covers the keys that any of the queries first..last (inclusive) sees.
  [[nodiscard]] constexpr KeyRange keys_of_any(const Request& request, int first, int last) const {
    return {keys_of(request, first).begin, keys_of(request, last).end};
  }

  /// The keys that all of the queries first..last (inclusive) see.
  [[nodiscard]] constexpr KeyRange keys_of_all(const Request& request, int first, int last) const {
    return {keys_of(request, last).begin, keys_of(request, first).end};
  }
};

}  // namespace pagewarp::attn
