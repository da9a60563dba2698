// A warp tests the drafts of a request, and writes all its results but the new token.
#pragma once

#include "device/warp.cuh"
#include "sampling/kernels/row.cuh"

namespace pagewarp::sampling {

PW_KERNEL(sampling_test_drafts, 32, 1, Problem) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int request = ptx::block_index();
  const RandomStream stream = args.stream_of(kGlobal, request);
  Refusal refusal{-1, 0};
  int accepted = 0;
  PW_NO_UNROLL
  for (int first = 0; first <= args.drafts; first += 32) {
    const int i = first + lane_index();
    const i64 token = i < args.drafts ? args.draft_tokens.integer(kGlobal, request, i) : -1;
    const bool is_draft = token >= 0 && token < args.vocabulary;
    const int column = static_cast<int>(token);
    const bool passes =
        is_draft && accepts_draft(stream.fraction(kFirstDraftTest + i),
                                  score_at(args.draft_probs.at<u8>(request, i), column),
                                  score_at(args.scores.at<u8>(request, i), column));
    accepted += ptx::count_bits(ptx::lanes_where(passes));
    const int lane = ptx::first_lane(!passes);
    if (refusal.position < 0 && lane >= 0) {
      refusal = {first + lane, ptx::shuffle(is_draft ? 1 : 0, lane)};
    }
    const bool emitted = refusal.position < 0 || i < refusal.position;
    if (i <= args.drafts) args.tokens.set_integer(kGlobal, emitted ? token : -1, request, i);
  }
  if (lane_index() == 0) {
    ptx::store_global(args.refusals + request, refusal);
    args.emitted.add(kGlobal, refusal.position, request);
    args.accepted.add(kGlobal, accepted, request);
  }
}

}  // namespace pagewarp::sampling
