// What an attention plan fixes, as python/pagewarp/_spec.py passes it.
#pragma once

#include "arguments.h"
#include "pagewarp/attention.h"

namespace pagewarp::bindings {

inline AttentionSpec read_spec(Arguments& in) {
  return {.device = in.device("device"),
          .dtype = in.dtype("dtype"),
          .query_heads = in.integer("query_heads"),
          .kv_heads = in.integer("kv_heads"),
          .head_dim = in.integer("head_dim"),
          .page_size = in.optional_count("page_size"),
          .max_requests = in.integer("max_requests"),
          .max_query_tokens = in.integer("max_query_tokens"),
          .max_query_len = in.optional_count("max_query_len"),
          .value_dim = in.optional_count("value_dim"),
          .kv_dtype = in.optional_dtype("kv_dtype"),
          .out_dtype = in.optional_dtype("out_dtype"),
          .batch_invariant = in.flag("batch_invariant")};
}

}  // namespace pagewarp::bindings
