// The requests of a batch, shared out among the schedule's threads.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/kept_requests.cuh"
#include "attention/kernels/schedule_memory.cuh"
#include "attention/kernels/work.h"
#include "device/block_scan.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// A thread takes adjacent requests, so a pass over any number of them needs only one scan.
class OwnRequests {
 public:
  u32 faults = 0;  ///< Of this thread's requests. A pass over them completes it.

  /// Stores each request with sound bounds. Every thread of the block calls it.
  PW_INLINE OwnRequests(const BatchIndex& batch, const ScheduleMemory& memory, ScheduleScan& scan)
      : memory_(memory), own_(batch.requests, ceil_div(batch.requests, kScheduleThreads)) {
    int last_end = 0;
    PW_NO_UNROLL
    for (int b = own_.begin; b < own_.end; ++b) {
      const Request request = read_request(batch, b, LoadGlobal{}, faults);
      memory.requests.set(b, request);
      last_end = greater(last_end, request.query_start + request.query_len);
    }
    claimed_tokens_ = scan.max(last_end).before;
  }

  [[nodiscard]] PW_INLINE bool are_several() const { return own_.end - own_.begin > 1; }

  /// Calls `visit(b, request)` for each. One that overlaps an earlier request is empty.
  template <class Visit>
  PW_INLINE void for_each(Visit visit) {
    int claimed_tokens = claimed_tokens_;
    PW_NO_UNROLL
    for (int b = own_.begin; b < own_.end; ++b) {
      const Request request = memory_.requests[b];
      visit(b, unless_claimed(request, claimed_tokens, faults));
      claimed_tokens = greater(claimed_tokens, request.query_start + request.query_len);
    }
  }

 private:
  const ScheduleMemory& memory_;
  ThreadRange own_;
  int claimed_tokens_;  ///< By the requests of earlier threads.
};

}  // namespace pagewarp::attn
