// A block, or a crew of them, makes one draw from a surveyed row.
#pragma once

#include "sampling/kernels/cut.cuh"
#include "sampling/kernels/tries.cuh"

namespace pagewarp::sampling {

PW_INLINE void write_draw(const Problem& problem, int column, float log_prob, bool valid) {
  const int draw = Crew(problem).draw();
  const int position = kResidual ? ptx::load_global(problem.refusals + draw).position : 0;
  problem.tokens.set_integer(kGlobal, column, draw, position);
  if (problem.log_probs.given()) ptx::store_global(problem.log_probs.at<float>(draw), log_prob);
  problem.set_valid(kGlobal, draw, valid);
}

PW_INLINE void write_token(const Problem& problem, const Chunks& chunks, Token token) {
  const float log2_prob = chunks.weights().log2_of(token.score) - ptx::log2(notes().total);
  write_draw(problem, token.column, lesser(log2_prob * (1 / kLog2E), 0.0F), true);
}

/// Returns whether this block has no more to do.
PW_INLINE bool draw_by_tries(const Problem& problem, Chunks& chunks, Cluster& cluster,
                             u64 fraction) {
  Tries tries(chunks, fraction);
  const Verdict verdict =
      kResidual ? Verdict{true, 1} : tries.judge(notes().filters, Crew(problem), cluster);
  if (verdict.goes_on && verdict.passed != 0 && cluster.is_first_thread()) {
    write_token(problem, chunks, tries[verdict.first()]);
  }
  return !verdict.goes_on || verdict.passed != 0;
}

PW_INLINE void draw_above_cut(const Problem& problem, Chunks& chunks, Cluster& cluster) {
  apply_filters(problem, chunks, cluster, [&](auto& tokens, float cut) {
    tokens.pick(cut, notes().last_fraction,
                [&](Token token) { write_token(problem, chunks, token); });
  });
}

PW_KERNEL(sampling_draw, kRowThreads, kRowBlocksPerSm, Problem) {
  // The survey has waited for every earlier kernel, and writes only the workspace and the offsets.
  const Crew crew(args);
  const int row = args.row_of(kGlobal, crew.draw());
  const RowFilters filters = args.filters_of(kGlobal, greater(row, 0));
  if (!crew.leads() && (row < 0 || filters.top_k > 0 || filters.top_p >= 1)) return;
  const bool shared = needs_cluster(filters);
  if (!shared && crew.member() > 0) return;
  const i64 seed = args.seed.of(kGlobal, crew.draw());
  Team team;
  Cluster cluster = assemble_cluster(args, shared);
  Chunks chunks(args, greater(row, 0), team);
  Search::clear_bins();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (row < 0) {
    if (cluster.is_first_thread()) write_draw(args, 0, not_a_number(), false);
    return;
  }
  const i64 offset = args.offset.of(kGlobal, crew.draw());
  const bool valid = chunks.weigh(filters.scale) && filters.valid;
  RandomStream stream = args.stream_of(crew.draw(), seed, offset);
  stream.offset -= args.advanced_offsets > 0 ? 1 : 0;
  // Only the tries need the fractions in every warp.
  const bool needs_fraction = kResidual || filters.top_k == 0 || ptx::thread_index() < 32;
  u64 fraction = 0;
  if (needs_fraction) fraction = stream.fraction(kResidual ? kResidualPick : lane_index());
  keep_notes(kLastPick, {filters, chunks.total(), fraction});

  if (!valid || filters.greedy) {
    const int column = chunks.first_top();
    if (ptx::thread_index() > 0 || crew.member() > 0) return;
    valid ? write_token(args, chunks, {column, chunks.top()})
          : write_draw(args, column, not_a_number(), false);
  } else if (kResidual) {
    draw_by_tries(args, chunks, cluster, fraction);
  } else if (filters.top_k > 0 || !draw_by_tries(args, chunks, cluster, fraction)) {
    draw_above_cut(args, chunks, cluster);
  }
}

}  // namespace pagewarp::sampling
