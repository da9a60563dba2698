// A block, or a cluster of them, finds what stays of a surveyed row, and its weight.
#pragma once

#include "sampling/kernels/cut.cuh"

namespace pagewarp::sampling {

PW_KERNEL(sampling_settle_rows, kRowThreads, kRowBlocksPerSm, Problem) {
  // The survey has waited for every earlier kernel, and writes only summaries.
  const int row = ptx::block_index() >> args.crew_shift;
  const RowFilters filters = args.filters_of(kGlobal, row);
  const bool shared = needs_cluster(filters);
  if (!shared && (ptx::block_index() & (args.cluster - 1)) > 0) return;
  Team team;
  Cluster cluster = assemble_cluster(args, shared);
  Chunks chunks(args, row, team);
  Search::clear_bins();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const bool valid = chunks.weigh(filters.scale) && filters.valid;
  float cut = kLeastScore;
  float total = chunks.total();
  int only_column = -1;
  if (!valid) {
    cut = minus_infinity();
    total = not_a_number();
  } else if (filters.greedy) {
    cut = chunks.top();
    total = 1;
    only_column = chunks.first_top();
  } else if (filters.top_k > 0 || filters.top_p < 1 || filters.min_p > 0) {
    keep_notes(0, {.filters = filters, .total = total});
    apply_filters(args, chunks, cluster, [&](auto& tokens, float least) {
      cut = least;
      total = tokens.total(least);
    });
  }
  if (!cluster.is_first_thread()) return;
  ptx::store_global(args.cuts + row, RowCut{cut, chunks.top(), 1 / total, only_column});
  args.set_valid(kGlobal, row, valid);
}

}  // namespace pagewarp::sampling
