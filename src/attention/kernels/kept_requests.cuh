// The requests of a batch, as every schedule kernel reads them.
#pragma once

#include "attention/kernels/batch.h"
#include "device/block_scan.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// The request, or an empty one if its queries start before the end of an earlier one's.
PW_INLINE Request unless_claimed(const Request& request, int claimed_tokens, u32& faults) {
  if (request.query_len == 0 || request.query_start >= claimed_tokens) return request;
  faults |= kBadQueryRange;
  return {};
}

/// Request `index` with sound bounds. It is empty if it is past all, or if its queries start before
/// the end of an earlier one's. The threads of a block take consecutive requests in each call, and
/// `claimed_tokens`, which starts as 0, carries that end from one call to the next.
template <int kThreads>
PW_INLINE Request read_kept_request(const BatchIndex& batch, int index, BlockScan<kThreads>& scan,
                                    int& claimed_tokens, u32& faults) {
  Request request{};
  if (index < batch.requests) request = read_request(batch, index, LoadGlobal{}, faults);
  const Prefix<int> ends = scan.max(request.query_start + request.query_len);
  request = unless_claimed(request, greater(claimed_tokens, ends.before), faults);
  claimed_tokens = greater(claimed_tokens, ends.total);
  return request;
}

}  // namespace pagewarp::attn
