// A user's variant as an FFI object, so that a run need not copy its source.
#pragma once

#include "arguments.h"
#include "pagewarp/attention_variant.h"

namespace pagewarp::bindings {

/// Takes a result of the function `attention_variant`, or None for null.
const AttentionVariant* read_variant(Arguments& in);

}  // namespace pagewarp::bindings
