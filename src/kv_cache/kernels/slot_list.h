// Where new tokens go, for every cache writer.
#pragma once

#include "device/types.h"

namespace pagewarp::kv_cache {

struct SlotList {
  const u8* entries;
  i64 stride;    ///< In bytes.
  bool wide;     ///< Whether they are int64.
  int capacity;  ///< Slots in the cache.
  u32* status;   ///< May be null.

  template <class Load>
  [[nodiscard]] constexpr i64 of(int token, Load load) const {
    const u8* entry = entries + (token * stride);
    return wide ? load(reinterpret_cast<const i64*>(entry))
                : load(reinterpret_cast<const int*>(entry));
  }
};

}  // namespace pagewarp::kv_cache
