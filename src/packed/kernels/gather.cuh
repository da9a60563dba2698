// The kernel of `Gather`. A thread's loads are all in flight before its first store.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "packed/kernels/problem.h"

namespace pagewarp::packed {

PW_KERNEL(packed_gather, kGatherThreads, 1, Gather) {
  const int first = ptx::block_index() / args.column_blocks() * kGatherTokens;
  const int place =
      2 * ((ptx::block_index() % args.column_blocks() * kGatherThreads) + ptx::thread_index());
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (place >= args.sorted_depth) return;
  const auto columns =
      ptx::load_global(reinterpret_cast<const Vector<int, 2>*>(args.order + place));
  Vector<u16, 2> pairs[kGatherTokens];
  PW_UNROLL
  for (int i = 0; i < kGatherTokens; ++i) {
    const u16* row = args.activations + (lesser(first + i, args.tokens - 1) * args.token_stride);
    PW_UNROLL
    for (int j = 0; j < 2; ++j) {
      pairs[i].at[j] = args.has(columns.at[j]) ? ptx::load_global(row + columns.at[j]) : u16{0};
    }
  }
  PW_UNROLL
  for (int i = 0; i < kGatherTokens; ++i) {
    if (first + i >= args.tokens) break;
    u16* target = args.out + (i64{first + i} * args.sorted_depth) + place;
    ptx::store_global(reinterpret_cast<Vector<u16, 2>*>(target), pairs[i]);
  }
}

}  // namespace pagewarp::packed
