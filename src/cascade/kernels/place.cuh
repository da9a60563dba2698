// Finds each query token's group in every level of a cascade. A thread takes one token.
//
// A block reads a level's groups, one to a thread, and keeps them in shared memory with the running
// maximum of their ends. That never falls, whatever the index holds, so it can be searched.
#pragma once

#include "cascade/kernels/placement.h"
#include "device/block_scan.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::cascade {

struct alignas(16) Entry {
  Group group;
  int claimed;  ///< The largest end of this group and all before it.
};

using Scan = BlockScan<kPlaceThreads>;
static_assert(Scan::kSharedBytes + (sizeof(Entry) * kPlaceThreads) <= kPlaceSharedBytes);

/// The whole block calls it.
PW_INLINE Group find_group(const attn::BatchIndex& level, int token, Scan& scan) {
  const SharedArray<Entry> entries{ptx::shared_base() + Scan::kSharedBytes};
  const int block_end = (ptx::block_index() + 1) * kPlaceThreads;
  Group found{};
  int claimed = 0;
  for (int first = 0; first < level.requests && claimed < block_end; first += kPlaceThreads) {
    const int b = first + ptx::thread_index();
    const Group group = b < level.requests ? read_group(level, b, LoadGlobal{}) : Group{};
    const Prefix<int> ends = scan.max(group.end);  // Its barrier also ends the last search.
    const int before = greater(claimed, ends.before);
    // Attention drops a group that starts before the end of an earlier one.
    entries.set(ptx::thread_index(),
                {group.start < before ? Group{} : group, greater(before, group.end)});
    ptx::sync_block();

    if (token >= claimed && token < ends.total) {
      int index = 0;
      for (int step = kPlaceThreads / 2; step > 0; step /= 2) {
        if (entries[index + step - 1].claimed <= token) index += step;
      }
      found = entries[index].group;
    }
    claimed = greater(claimed, ends.total);
  }
  return found;
}

PW_KERNEL(cascade_place, kPlaceThreads, 1, Placement) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int token = (ptx::block_index() * kPlaceThreads) + ptx::thread_index();
  if (token == 0) ptx::store_global(&args.tags->scheduled, args.plan_tag);
  Scan scan(ptx::shared_base());
  args.place(
      token, [&](int level) { return find_group(args.levels[level], token, scan); },
      [](int* entry, int value) { ptx::store_global(entry, value); });
}

}  // namespace pagewarp::cascade
