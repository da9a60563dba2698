// The check of new rows that are [tokens, channels].
#pragma once

#include "attention/kernels/batch.h"
#include "core/checks.h"
#include "kv_cache/kernels/token_rows.h"

namespace pagewarp::kv_cache {

/// For a tensor whose shape has been checked.
inline TokenRows check_token_rows(const Checker& check, const char* name, const TensorView& rows) {
  check.range("the token count", rows.shape[0], 0, attn::kMaxQueryRows);
  check.rows(name, rows, 16);
  if (is_empty(rows)) return {};
  return {static_cast<const u8*>(rows.data), stride_bytes(rows, 0)};
}

}  // namespace pagewarp::kv_cache
