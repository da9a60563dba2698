// A block, or a cluster of them, finds what stays of a surveyed row, and its weight.
#pragma once

#include "sampling/kernels/cut.cuh"

namespace pagewarp::sampling {

PW_KERNEL(sampling_settle_rows, kRowThreads, kRowBlocksPerSm, Problem) {
  // The survey has waited for every earlier kernel, and writes only summaries.
  const int row = ptx::block_index() >> args.crew_shift;
  const RowFilters filters = args.filters_of(kGlobal, row);
  const bool shared = needs_cluster(args, filters);
  if (!shared && (ptx::block_index() & (args.cluster - 1)) > 0) return;
  Team team;
  Cluster cluster = assemble_cluster(args, shared);
  Chunks chunks(args, row, team);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const bool valid = chunks.weigh(filters.scale) && filters.valid;
  const auto write = [&](float cut, float total, int only_column = -1) {
    if (!cluster.is_first_thread()) return;
    ptx::store_global(args.cuts + row, RowCut{cut, chunks.top(), 1 / total, only_column});
    args.set_valid(kGlobal, row, valid);
  };
  if (!valid) {
    write(minus_infinity(), not_a_number());
  } else if (filters.greedy) {
    write(chunks.top(), 1, chunks.first_top());
  } else if (filters.top_k == 0 && filters.top_p >= 1 && filters.min_p <= 0) {
    write(kLeastScore, chunks.total());
  } else {
    keep_notes(0, {.filters = filters, .total = chunks.total()});
    apply_filters(args, chunks, cluster,
                  [&](auto& tokens, float cut) { write(cut, tokens.total(cut)); });
  }
}

}  // namespace pagewarp::sampling
