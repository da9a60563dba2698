// The new rows of a writer that takes one for each token.
#pragma once

#include "device/types.h"

namespace pagewarp::kv_cache {

struct TokenRows {
  const u8* data;
  i64 stride;  ///< In bytes.

  [[nodiscard]] constexpr const u8* row(int token) const { return data + (token * stride); }
};

}  // namespace pagewarp::kv_cache
