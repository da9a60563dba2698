// A block makes one draw from a surveyed row.
#pragma once

#include "sampling/kernels/cut.cuh"
#include "sampling/kernels/tries.cuh"

namespace pagewarp::sampling {

PW_INLINE void write_draw(const Problem& problem, int column, float log_prob, bool valid) {
  const int draw = ptx::block_index();
  const int position = kResidual ? ptx::load_global(problem.refusals + draw).position : 0;
  problem.tokens.set_integer(kGlobal, column, draw, position);
  if (problem.log_probs.given()) ptx::store_global(problem.log_probs.at<float>(draw), log_prob);
  problem.set_valid(kGlobal, draw, valid);
}

/// Lane i holds number i of the draw's stream. One thread calls `take(token)`.
template <class Take>
PW_INLINE void draw_token(Chunks& chunks, const RowFilters& filters, u64 fraction, Take take) {
  const bool leader = ptx::thread_index() == 0;
  if (kResidual || filters.top_k == 0) {
    Tries tries(chunks, fraction);
    const int first = kResidual ? 0 : tries.first_to_pass(filters);
    if (first >= 0) {
      if (leader) take(tries[first]);
      return;
    }
  }
  Candidates candidates(chunks);
  const Cut cut = find_cut(chunks, candidates, filters);
  if (cut.in_candidates) {
    candidates.pick(cut.score, ptx::shuffle(fraction, kLastPick), take);
  } else {
    const SharedArray<Token> picks = chunks.pick<1>(fraction, kLastPick);
    if (leader) take(picks[0]);
  }
}

PW_KERNEL(sampling_draw, kRowThreads, 1024 / kRowThreads, Problem) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const bool leader = ptx::thread_index() == 0;
  const int row = args.row_of(kGlobal, ptx::block_index());
  if (row < 0) {
    if (leader) write_draw(args, 0, not_a_number(), false);
    return;
  }
  const RandomStream stream = args.stream_of(kGlobal, ptx::block_index(), true);
  const RowFilters filters = args.filters_of(kGlobal, row);
  Team team;
  Chunks chunks(args, row, team);
  const bool valid = chunks.weigh(filters.scale) && filters.valid;
  const float log2_total = ptx::log2(chunks.total());
  const auto take = [&](Token token) {
    const float log_prob = (chunks.weights().log2_of(token.score) - log2_total) * (1 / kLog2E);
    write_draw(args, token.column, valid ? lesser(log_prob, 0.0F) : not_a_number(), valid);
  };
  if (valid && !filters.greedy) {
    draw_token(chunks, filters, stream.fraction(lane_index()), take);
  } else {
    const int column = chunks.first_top();
    if (leader) take({column, chunks.top()});
  }
}

}  // namespace pagewarp::sampling
