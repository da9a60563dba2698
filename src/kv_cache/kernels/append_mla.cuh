// Writes each token's row to its slot of an MLA cache, with a warp to a token. Every lane has 16
// latent channels, and the first four also have the rotary ones.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "kv_cache/kernels/append_mla.h"
#include "kv_cache/kernels/quantise.h"
#include "kv_cache/kernels/slot_list.cuh"
#include "kv_cache/kernels/span.cuh"

namespace pagewarp::kv_cache {

PW_KERNEL(append_mla, RowLanes::kThreads, 1, MlaProblem) {
  constexpr RowLanes kRow = MlaConfig::kRow;
  constexpr int kGroupLanes = mla::kScaleGroup / kSpanChannels;
  const int token = kRow.row_of(ptx::block_index(), ptx::thread_index());
  const int lane = kRow.lane_of(ptx::thread_index());
  const bool has_rope = args.rope.data != nullptr && lane < mla::kRopeDim / kSpanChannels;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (token >= args.tokens) return;

  const mla::Cache& cache = args.cache;
  const i64 slot = args.slots.of(token, LoadGlobal{});
  const Span<kConfig.type> latent(args.latent.row(token), lane);
  const Span<kConfig.type> rope(args.rope.row(token), lane, has_rope);
  const float rope_scale = cache.rope_scale.get(LoadGlobal{});
  const float scale = kConfig.group_scales
                          ? rounded_scale(mla_scale(latent.largest_magnitude<mla::kScaleGroup>()),
                                          args.power_of_two_scales)
                          : cache.latent_scale.get(LoadGlobal{});
  if (!admit(args.slots, slot, lane == 0)) return;

  const MlaPlace place = args.place_of(static_cast<int>(slot));
  latent.store<kConfig.latent_type>(place.in(cache.latent), scale);
  if (has_rope) rope.store<kConfig.rope_type>(place.in(cache.rope), rope_scale);
  if (kConfig.group_scales && lane % kGroupLanes == 0) {
    ptx::store_global(reinterpret_cast<float*>(place.in(cache.scales)) + (lane / kGroupLanes),
                      scale);
  }
}

}  // namespace pagewarp::kv_cache
