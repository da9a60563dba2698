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

/// Positions count from the request's first key, and are clamped so that no sum of two overflows.
constexpr int kMaxPosition = kMaxKvLen;
constexpr int kMinPosition = 1024 - kMaxKvLen;
constexpr int kNoWindow = kMaxKvLen;

/// The positions of one request's queries.
struct QueryPositions {
  const int* listed;  ///< One for each query; null if they are consecutive.
  i64 offset;         ///< If they are consecutive, adding a token to this stays within an int.

  template <class Load>
  [[nodiscard]] constexpr int of(int token, Load load) const {
    if (listed == nullptr)
      return clamp(static_cast<int>(offset) + token, kMinPosition, kMaxPosition);
    return static_cast<int>(clamp<i64>(offset + load(listed + token), kMinPosition, kMaxPosition));
  }
};

/// Each pointer may be null.
struct PositionTensors {
  const int* first_query;
  const int* first_key;
  const int* queries;  ///< As many as the rows of `q`.

  template <class Load>
  [[nodiscard]] constexpr QueryPositions of(const Request& request, int index, Load load) const {
    if (first_query == nullptr && queries == nullptr) {
      return {nullptr, request.kv_len - request.query_len};
    }
    const i64 origin = first_key == nullptr ? 0 : load(first_key + index);
    if (queries != nullptr) return {queries + request.query_start, -origin};
    return {nullptr, clamp<i64>(load(first_query + index) - origin, kMinPosition - kMaxQueryRows,
                                kMaxPosition - 1)};
  }
};

/// The causal test and the window. Masks (masks.h) can only hide more.
struct Visibility {
  bool causal;
  int window_left = kNoWindow;  ///< At most kNoWindow.

  /// The keys that a query at `position` sees. Neither end falls as the position rises.
  [[nodiscard]] constexpr KeyRange keys_at(int position, int kv_len) const {
    return {clamp(position - window_left, 0, kv_len),
            causal ? clamp(position + 1, 0, kv_len) : kv_len};
  }

  /// Covers the keys that any query at a position from `lowest` to `highest` sees.
  [[nodiscard]] constexpr KeyRange keys_of_any(int lowest, int highest, int kv_len) const {
    return {keys_at(lowest, kv_len).begin, keys_at(highest, kv_len).end};
  }
};

}  // namespace pagewarp::attn
