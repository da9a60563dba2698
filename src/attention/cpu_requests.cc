#include "attention/cpu_requests.h"

#include <algorithm>

#include "core/host_memory.h"

namespace pagewarp::attn {

std::vector<KeptRequest> kept_requests(const BatchIndex& batch, u32& faults) {
  std::vector<KeptRequest> kept;
  kept.reserve(batch.requests);
  int claimed_tokens = 0;
  for (int b = 0; b < batch.requests; ++b) {
    const Request request = read_request(batch, b, kLoad, faults);
    if (request.query_len == 0) continue;
    if (request.query_start < claimed_tokens) {
      faults |= kBadQueryRange;
    } else {
      kept.push_back({request, b});
    }
    claimed_tokens = std::max(claimed_tokens, request.query_start + request.query_len);
  }
  return kept;
}

}  // namespace pagewarp::attn
