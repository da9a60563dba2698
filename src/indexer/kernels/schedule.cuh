// Cuts the requests, laid end to end, into shares of equal cost. It is one block.
#pragma once

#include "device/block_scan.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "indexer/kernels/rows.h"

namespace pagewarp::indexer {

static_assert(kScanBytes == BlockScan<kScheduleThreads>::kSharedBytes);

/// The last thread whose requests start at or before `cost`.
PW_INLINE int thread_at(SharedArray<i64> starts, i64 cost) {
  int thread = 0;
  PW_UNROLL
  for (int jump = kScheduleThreads / 2; jump > 0; jump /= 2) {
    if (starts[thread + jump] <= cost) thread += jump;
  }
  return thread;
}

PW_KERNEL(indexer_schedule, kScheduleThreads, 1, ScheduleProblem) {
  const int thread = ptx::thread_index();
  const int each = ceil_div(args.rows.groups, kScheduleThreads);
  const auto first_of = [&](int owner) { return lesser(owner * each, args.rows.groups); };
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  i64 own = 0;
  for (int group = first_of(thread); group < first_of(thread + 1); ++group) {
    own += args.rows.cost(group, LoadGlobal{});
  }
  const Prefix<i64> cost = BlockScan<kScheduleThreads>(ptx::shared_base()).sum(own);
  const SharedArray<i64> starts{ptx::shared_base() + kScanBytes};
  starts.set(thread, cost.before);
  ptx::sync_block();

  for (int boundary = thread; boundary <= args.shares; boundary += kScheduleThreads) {
    const i64 target = args.target(boundary, cost.total);
    const int owner = thread_at(starts, target);
    ptx::store_global(
        args.boundaries + boundary,
        args.advance(first_of(owner), first_of(owner + 1), target - starts[owner], LoadGlobal{}));
  }
}

}  // namespace pagewarp::indexer
