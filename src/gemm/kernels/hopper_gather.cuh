// Tokens that are not adjacent in memory. The last two loading warps copy them into the stages.
//
// Eight adjacent lanes take a row of a panel, so that a line of memory is one request to L2.
#pragma once

#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "gemm/kernels/hopper_stages.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

static_assert(!kGathers || kCluster == 1);

constexpr int kGatherThreads = 64;

/// Rows past the tile's last, and columns past the depth, get zeros.
PW_INLINE void gather_tokens(const HopperArgs& args) {
  constexpr int kCopies = kTileTokens / 8;  // Of a thread, in each panel.
  const Problem& problem = args.run.problem;
  const int first_row = (ptx::thread_index() >> 3) & 7;
  const int chunk = ptx::thread_index() & 7;
  StageRing ring = stage_ring();
  for_each_work(args.run, [&](const Work& work) {
    const int rows = work.tokens.count - first_row;
    const u32* listed = args.row_offsets + work.tokens.first + first_row;
    u32 offsets[kCopies];
    PW_UNROLL
    for (int i = 0; i < kCopies; ++i)
      offsets[i] = 8 * i < rows ? ptx::load_global(listed + (8 * i)) : 0;
    u32 byte = 16 * chunk;
    PW_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      ring.wait_until_empty();
      const ptx::SharedAddress first = ring.tile().tokens().chunk(first_row, chunk);
      PW_UNROLL
      for (int panel = 0; panel < kPanels; ++panel, byte += 128) {
        const int live = byte < 2U * problem.depth ? rows : 0;
        const u8* source = problem.activations + byte;
        PW_UNROLL
        for (int i = 0; i < kCopies; ++i) {
          ptx::copy_async(TokenRows::moved(first, 8 * i, 8 * panel), source + offsets[i],
                          8 * i < live);
        }
      }
      ring.publish_after_copies();
    }
  });
}

}  // namespace pagewarp::gemm
