// Quantises each token's key into its slot of the indexer's cache, with eight lanes to a token.
//
// They meet to find the largest elements, so every lane runs up to there, token or no token.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "kv_cache/kernels/append_indexer.h"
#include "kv_cache/kernels/quantise.h"
#include "kv_cache/kernels/slot_list.cuh"
#include "kv_cache/kernels/span.cuh"

namespace pagewarp::kv_cache {

PW_KERNEL(append_indexer, RowLanes::kThreads, 1, IndexerProblem) {
  constexpr RowLanes kRow = IndexerConfig::kRow;
  constexpr int kGroup = kConfig.fp4 ? kFp4Group : indexer::kChannels;
  constexpr int kGroupLanes = kGroup / kSpanChannels;
  const int own_token = kRow.row_of(ptx::block_index(), ptx::thread_index());
  const int token = lesser(own_token, args.tokens - 1);
  const int lane = kRow.lane_of(ptx::thread_index());
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const i64 slot = args.slots.of(token, LoadGlobal{});
  const Span<kConfig.type> key(args.k.row(token), lane);
  const float scale = rounded_scale(indexer_scale(key.largest_magnitude<kGroup>(), kConfig.fp4),
                                    args.power_of_two_scales);
  if (own_token >= args.tokens || !admit(args.slots, slot, lane == 0)) return;

  const IndexerPlace place = args.place_of(static_cast<int>(slot));
  if (kConfig.fp4) {
    key.store_fp4(place.data, scale);
    if (lane % kGroupLanes == 0) {
      ptx::store_global(place.scales + (lane / kGroupLanes), ue8m0_code(ptx::bits_of(scale)));
    }
  } else {
    key.store<Element::kE4M3>(place.data, scale);
    if (lane == 0) ptx::store_global(reinterpret_cast<float*>(place.scales), scale);
  }
}

}  // namespace pagewarp::kv_cache
