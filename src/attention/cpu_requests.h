// The requests of a batch in CPU memory, as every schedule reads them.
#pragma once

#include <vector>

#include "attention/kernels/batch.h"

namespace pagewarp::attn {

struct KeptRequest {
  Request request;
  int index;  ///< In the batch.
};

/// Those that have queries, and start at or after the end of all earlier ones. So they are in the
/// order of their rows.
std::vector<KeptRequest> kept_requests(const BatchIndex& batch, u32& faults);

}  // namespace pagewarp::attn
