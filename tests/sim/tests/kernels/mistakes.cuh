// The kernels of mistakes.h.
#pragma once

#include "device/ptx/cluster.cuh"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/tma.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/ptx/wgmma_sparse.cuh"
#include "kernels/mistakes.h"

namespace pagewarp::test {

using enum Mistake;
using Chunk = Vector<u32, 4>;

PW_INLINE void fetch_chunk(const MistakeArgs& args, int chunk) {
  const u32* source = args.in + (4 * (chunk + args.pick(0, kGlobalLoadPastEnd, 1)));
  ptx::prefetch_line(args.in + (4 * (chunk + args.pick(0, kPrefetchPastEnd, 1))));
  ptx::copy_async(ptx::shared_base() + (16 * ptx::thread_index()),
                  source + args.pick(0, kGlobalMisaligned, chunk == 0 ? 1 : 0), true);
  if (!args.makes(kNoCommit)) ptx::commit_copies();
  if (args.makes(kCopyWaitOneGroupShort)) {
    ptx::wait_copies<1>();
  } else if (!args.makes(kNoCopyWait)) {
    ptx::wait_copies<0>();
  }
}

PW_INLINE void meet_partner_warp(const MistakeArgs& args) {
  const int thread = ptx::thread_index();
  int count = args.pick(64, kBarrierCountTooHigh, 96);
  count = args.pick(count, kBarrierCountTooLow, 32);
  count = args.pick(count, kBarrierCountsDiffer, thread % 64 < 32 ? 64 : 96);
  count = args.pick(count, kBarrierCountNotWholeWarps, 63);
  if (args.makes(kLaneDiverges) && thread == 5) ptx::sync_warp();
  if (!args.makes(kNoBarrier)) ptx::sync_named(1 + (thread / 64), count);
}

/// Reverses each run of 64 chunks, through shared memory.
PW_KERNEL(reverse, kReverseThreads, 1, MistakeArgs) {
  if (!args.makes(kNoWaitForPrevious) && !args.makes(kLateWaitForPrevious))
    ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int thread = ptx::thread_index();
  const int chunk = (ptx::block_index() * kReverseThreads) + thread;
  if (args.makes(kLaneLeavesEarly) && thread == 5) return;
  fetch_chunk(args, chunk);
  meet_partner_warp(args);

  int offset = 16 * (thread ^ 63);
  offset = args.pick(offset, kSharedPastEnd, thread == 7 ? kReverseSharedBytes : offset);
  offset = args.pick(offset, kSharedNeverWritten, offset + (16 * kReverseThreads));
  offset = args.pick(offset, kSharedMisaligned, offset + 8);
  const auto value =
      ptx::load_shared<Chunk>(args.pick(ptx::shared_base(), kSharedWithoutBase, 0U) + offset);
  ptx::store_global(
      reinterpret_cast<Chunk*>(args.out) + chunk + args.pick(0, kGlobalStorePastEnd, 1), value);
  if (args.makes(kLateWaitForPrevious)) ptx::wait_for_previous_kernel();
}

// Shared memory holds one tile of 64 x 64 bf16, a tile of zeros and three barriers.
PW_INLINE ptx::SharedAddress tile() { return ptx::shared_base(); }
PW_INLINE ptx::SharedAddress zeros() { return tile() + kTileBytes; }
PW_INLINE ptx::SharedAddress full() { return zeros() + kTileBytes; }
PW_INLINE ptx::SharedAddress empty() { return full() + 8; }

PW_INLINE ptx::SharedAddress unwatched() { return full() + 16; }

PW_INLINE void set_up(const MistakeArgs& args) {
  if (ptx::thread_index() == 0 && !args.makes(kNoMbarrierInit)) {
    ptx::mbarrier_init(full(), 1);
    ptx::mbarrier_init(empty(), args.pick(128, kMbarrierCountTooHigh, 129));
    ptx::fence_mbarrier_init();
  }
  for (int at = 16 * ptx::thread_index(); at < kTileBytes; at += 16 * kPipelineThreads) {
    ptx::store_shared(zeros() + at, Chunk{});
  }
  if (!args.makes(kNoProxyFence)) ptx::fence_async_proxy();
  ptx::sync_block();
}

PW_INLINE void load_tiles(const MistakeArgs& args) {
  const TensorMap copy = args.map;
  ptx::mbarrier_init(unwatched(), 1);
  for (int step = 0; step < kPipelineSteps + args.pick(0, kTmaNeverAwaited, 1); ++step) {
    if (!args.makes(kNoEmptyWait)) ptx::mbarrier_wait(empty(), (step & 1) ^ 1);
    ptx::mbarrier_arrive_expecting(full(), kTileBytes + args.pick(0, kTooManyBytesExpected, 16));
    if (args.makes(kPhaseNeverAwaited)) ptx::mbarrier_arrive(unwatched());
    if (args.makes(kExtraArrival)) ptx::mbarrier_arrive(full());
    ptx::tma_load(tile() + args.pick(0, kTmaMisaligned, 64),
                  args.makes(kTensorMapCopied) ? copy : args.map, 0, 0, step, 0, full());
  }
}

PW_INLINE u64 describe(const MistakeArgs& args, ptx::SharedAddress start) {
  if (args.makes(kDescriptorsDiffer) && ptx::thread_index() >= 224) start += 1024;
  if (args.makes(kDescriptorPastEnd)) start += 2 * kTileBytes;
  return u64{args.pick(0x40000040U, kWrongSwizzle, 0x80000040U)} << 32 | 0x10000 | start >> 4;
}

/// Adds the tile's first 16 columns times the transpose of their first 16 rows, and then zero.
PW_INLINE void issue_products(const MistakeArgs& args, float (&sums)[8], u32 (&a)[4]) {
  if (!args.makes(kNoWgmmaFence)) ptx::wgmma_fence();
  ptx::wgmma<Element::kBF16, false>(sums, describe(args, tile()), describe(args, tile()), true);
  ptx::wgmma<Element::kBF16, false>(sums, a, describe(args, zeros()), true);
  ptx::wgmma_commit();
}

PW_INLINE void write_sums(const MistakeArgs& args, float (&sums)[8]) {
  ptx::pin_registers(sums);
  u32* out = args.out + (8 * ((128 * ptx::block_index()) + (ptx::thread_index() % 128)));
  for (int i = 0; i < 8; ++i) ptx::store_global(out + i, ptx::bits_of(sums[i]));
}

PW_INLINE void multiply_tiles(const MistakeArgs& args) {
  float sums[8] = {};
  u32 a[4] = {};
  for (int step = 0; step < kPipelineSteps; ++step) {
    const bool last = step == kPipelineSteps - 1;
    if (!args.makes(kLateFullWait)) ptx::mbarrier_wait(full(), step & 1);
    issue_products(args, sums, a);
    if (args.makes(kLateFullWait)) ptx::mbarrier_wait(full(), step & 1);
    if (args.makes(kEarlyRelease)) ptx::mbarrier_arrive(empty());
    if (args.makes(kOperandRegistersReused)) ++a[2];
    if (last && args.makes(kReadBeforeWgmmaWait)) write_sums(args, sums);
    if (!last || !args.makes(kWgmmaNeverAwaited)) ptx::wgmma_wait<0>();
    if (!args.makes(kEarlyRelease)) ptx::mbarrier_arrive(empty());
  }
  if (!args.makes(kReadBeforeWgmmaWait)) write_sums(args, sums);
}

/// Warpgroup 0 loads tiles by TMA, one at a time, and warpgroup 1 multiplies them.
PW_KERNEL(pipeline, kPipelineThreads, 2, MistakeArgs) {
  set_up(args);
  ptx::wait_for_previous_kernel();
  if (ptx::thread_index() < 128) {
    ptx::shrink_registers<40>();
    if (ptx::thread_index() == 0) load_tiles(args);
  } else {
    args.makes(kTooManyRegisters) ? ptx::grow_registers<224>() : ptx::grow_registers<216>();
    multiply_tiles(args);
  }
}

PW_INLINE ptx::SharedAddress landed() { return empty() + 8; }

PW_INLINE void copy_tiles(const MistakeArgs& args) {
  const int input_bytes = kPipelineSteps * kTileBytes;
  if (args.makes(kRunPastEnd)) ptx::tma_copy(tile(), args.in + 4, input_bytes, landed());
  if (args.makes(kRunOfOddSize)) ptx::tma_copy(tile(), args.in, 8, landed());
  for (int step = 0; step < kPipelineSteps + args.pick(0, kArrivalNeverAwaited, 1); ++step) {
    ptx::mbarrier_wait(empty(), (step & 1) ^ 1);
    const u32* source = args.in + (step % kPipelineSteps * kTileBytes / 4);
    for (int chunk = ptx::thread_index(); chunk < kTileBytes / 16; chunk += 128) {
      ptx::copy_async(tile() + (16 * (chunk ^ (chunk / 8 % 8))), source + (4 * chunk), true);
    }
    if (args.makes(kFenceBeforeLanding)) ptx::fence_async_proxy();
    args.makes(kPlainArrival) ? ptx::mbarrier_arrive(landed())
                              : ptx::mbarrier_arrive_after_copies(landed());
  }
}

PW_INLINE void fence_tiles(const MistakeArgs& args) {
  for (int step = 0; step < kPipelineSteps; ++step) {
    ptx::mbarrier_wait(landed(), step & 1);
    if (!args.makes(kNoFenceAfterLanding) && !args.makes(kFenceBeforeLanding))
      ptx::fence_async_proxy();
    ptx::mbarrier_arrive(full());
  }
}

/// Warpgroup 0 loads tiles by cp.async, a thread of warpgroup 1 fences, and warpgroup 2 multiplies.
PW_KERNEL(relay, kRelayThreads, 1, MistakeArgs) {
  const int thread = ptx::thread_index();
  if (thread == 0) ptx::mbarrier_init(landed(), 128);
  set_up(args);
  ptx::wait_for_previous_kernel();
  if (thread < 128) copy_tiles(args);
  if (thread == 128) fence_tiles(args);
  if (thread >= 256) multiply_tiles(args);
}

/// Each block of a pair arrives at the other's barrier, and then writes a sparse product of ones.
PW_KERNEL(greet, 128, 1, MistakeArgs) {
  constexpr u32 kOnes[4] = {0x3C003C00, 0x3C003C00, 0x3C003C00, 0x3C003C00};
  const int other = (ptx::block_index() + 1) % 2;
  if (ptx::thread_index() == 0) ptx::mbarrier_init(ptx::shared_base(), 128);
  args.makes(kNoClusterSync) ? ptx::sync_block() : ptx::sync_cluster();
  ptx::wait_for_previous_kernel();
  if (!args.makes(kNoGreeting)) {
    ptx::mbarrier_arrive_in(args.pick(other, kRankPastCluster, 2), ptx::shared_base());
  }
  if (!args.makes(kBlockLeavesEarly)) ptx::mbarrier_wait(ptx::shared_base(), 0);
  float d[8] = {};
  if (args.makes(kSparseLeftRunning)) {
    ptx::wgmma_fence();
    ptx::wgmma_sparse<Element::kF16, 0>(d, kOnes, ptx::shared_base() >> 4 & 0x3FFF, kOnes[0], true);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
  }
  ptx::mma_sparse<Element::kF16, 0>(d, kOnes, kOnes,
                                    args.pick(0x44444444, kPositionsDescend, 0x44444144));
  ptx::store_global(args.out + ptx::block_index(), ptx::bits_of(d[0]));
}

}  // namespace pagewarp::test
