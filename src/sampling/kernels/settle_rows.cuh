// A block finds what stays of a surveyed row, and its weight.
#pragma once

#include "sampling/kernels/cut.cuh"

namespace pagewarp::sampling {

PW_KERNEL(sampling_settle_rows, kRowThreads, 1024 / kRowThreads, Problem) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int row = ptx::block_index();
  const RowFilters filters = args.filters_of(kGlobal, row);
  Team team;
  Chunks chunks(args, row, team);
  const bool valid = chunks.weigh(filters.scale) && filters.valid;
  RowCut result{minus_infinity(), chunks.top(), not_a_number(), -1};
  if (valid && filters.greedy) {
    result.factor = 1;
    result.only_column = chunks.first_top();
  } else if (valid) {
    Candidates candidates(chunks);
    const Cut cut = find_cut(chunks, candidates, filters);
    result.cut = cut.score;
    result.factor = 1 / (cut.in_candidates ? candidates.total(cut.score) : chunks.total());
  }
  if (ptx::thread_index() == 0) {
    ptx::store_global(args.cuts + row, result);
    args.set_valid(kGlobal, row, valid);
  }
}

}  // namespace pagewarp::sampling
