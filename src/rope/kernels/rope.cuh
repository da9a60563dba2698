// Rotates queries and keys, and appends keys and values to a cache if there is one.
//
// The first blocks take the queries, the next the keys, and the last the values. A (token, head)
// belongs to adjacent lanes, which load it while its position and its slot are on their way. They
// meet only to find its largest element, so every lane runs up to there, whether it has a row or
// not. Both elements of a pair are read and written by one lane, so in place is safe.
#pragma once

#include "device/block_scan.cuh"
#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/span.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "kv_cache/kernels/slot_list.cuh"
#include "rope/kernels/head_row.cuh"
#include "rope/kernels/problem.h"

namespace pagewarp::rope {

using KernelArgs = Args<greater(kConfig.computed_pairs(), 1)>;
using RotatedRow = HeadRow<kConfig.head_dim, kConfig.rotary_dim>;

/// Lanes read different frequencies, which is slow from the arguments. They are copied before the
/// wait for the previous kernel.
PW_INLINE SharedArray<u64> shared_turns() { return {ptx::shared_base()}; }

PW_INLINE void share_turns(const KernelArgs& args) {
  static_assert(kMaxComputedPairs <= RowLanes::kThreads);
  const int pair = ptx::thread_index();
  if (pair < kConfig.computed_pairs()) shared_turns().set(pair, args.turns[pair]);
  ptx::sync_block();
}

/// The row of a lane. One that has none reads the first.
struct Seat {
  int lane;
  bool exists;
  int token;
  int head;

  PW_INLINE Seat(RowLanes lanes, int block, const Heads& heads) {
    const int own_row = lanes.row_of(block, ptx::thread_index());
    lane = lanes.lane_of(ptx::thread_index());
    exists = own_row < heads.rows && lanes.seats(ptx::thread_index());
    const int row = exists ? own_row : 0;
    token = heads.heads.quotient(row);
    head = row - (token * heads.heads.value);
  }

  [[nodiscard]] PW_INLINE bool leads_token() const { return exists && head == 0 && lane == 0; }
};

PW_INLINE void rotate(const KernelArgs& args, const Seat& seat, RotatedRow& row) {
  const Problem& problem = args.problem;
  const i64 position = problem.positions.of(seat.token, LoadGlobal{});
  row.widen();
  if constexpr (kConfig.table) {
    using Span = StoredSpan<kConfig.table_type, RotatedRow::kWeave>;
    const u8* cosines = problem.table.nearest_row(position);
    row.rotate([&](int first, SpanFloats& cos, SpanFloats& sin) {
      Span::load(cosines, first, kConfig.pairs()).widen(cos);
      Span::load(cosines, kConfig.pairs() + first, kConfig.rotary_dim).widen(sin);
    });
    if (!problem.table.has(position) && seat.leads_token() && problem.status != nullptr) {
      ptx::atomic_or_global(problem.status, kBadPosition);
    }
  } else {
    row.rotate([&](int first, SpanFloats& cos, SpanFloats& sin) {
      PW_UNROLL
      for (int i = 0; i < kSpanColumns; ++i) {
        const u64 turns = shared_turns()[first + RotatedRow::kWeave.column(i)];
        const auto phase = static_cast<float>(phase_of(position, turns));
        cos[i] = ptx::cos(phase * static_cast<float>(kRadiansPerPhase));
        sin[i] = ptx::sin(phase * static_cast<float>(kRadiansPerPhase));
      }
    });
  }
}

template <class Row>
PW_INLINE void append(const kv_cache::Problem& cache, const kv_cache::Side& side, const Seat& seat,
                      i64 slot, const Row& row) {
  float scale = 1;
  if constexpr (kConfig.compute_scales) {
    scale = kv_cache::fitting_scale(row.largest_magnitude(), kLargestFp8<kConfig.cache_type>);
  }
  if (!seat.exists || !kv_cache::admit(cache.slots, slot, seat.leads_token())) return;
  const kv_cache::Place place = cache.place_of(static_cast<int>(slot), seat.head);
  if constexpr (kConfig.compute_scales) {
    auto* entry = reinterpret_cast<float*>(place.in(side.scales.entries));
    if (seat.lane == 0) ptx::store_global(entry, scale);
  } else if constexpr (is_fp8(kConfig.cache_type)) {
    scale = side.scales.of(place.page, place.slot, seat.head, LoadGlobal{});
  }
  row.template store<kConfig.cache_type>(place.in(side.cache), scale);
}

template <Element kOutType, bool kAppends>
PW_INLINE void rotate_rows(const KernelArgs& args, const Heads& heads, int block) {
  const kv_cache::Problem& cache = args.problem.cache;
  constexpr RowLanes kLanes = RotatedRow::kLanes;
  const Seat seat(kLanes, block, heads);
  ptx::wait_for_previous_kernel();

  RotatedRow row(heads.in.row(seat.token, seat.head), seat.lane);
  const i64 slot = kAppends ? cache.slots.of(seat.token, LoadGlobal{}) : 0;
  const float scale = is_fp8(kOutType) ? heads.scale.of(0, 0, 0, LoadGlobal{}) : 1;
  rotate(args, seat, row);
  if (seat.exists && heads.out.data != nullptr) {
    row.store<kOutType>(heads.out.row(seat.token, seat.head), scale);
  }
  if constexpr (kAppends) {
    if (is_fp8(kConfig.cache_type)) row.round();  // As `append_kv` would have read it.
    append(cache, cache.k, seat, slot, row);
  }
}

template <int kDim>
PW_INLINE void append_values(const Problem& problem, int block) {
  const kv_cache::Problem& cache = problem.cache;
  constexpr RowLanes kLanes = HeadRow<kDim, 0>::kLanes;
  const Seat seat(kLanes, block, problem.k);
  ptx::wait_for_previous_kernel();

  HeadRow<kDim, 0> row(cache.v.source.row(seat.token, seat.head), seat.lane);
  const i64 slot = cache.slots.of(seat.token, LoadGlobal{});
  row.widen();
  append(cache, cache.v, seat, slot, row);
}

PW_KERNEL(apply_rope, RowLanes::kThreads, 1, KernelArgs) {
  ptx::let_next_kernel_start();
  if constexpr (!kConfig.table) share_turns(args);
  constexpr RowLanes kLanes = RotatedRow::kLanes;
  const Problem& problem = args.problem;
  const int key_block = ptx::block_index() - kLanes.blocks_for(problem.q.rows);
  const int value_block = key_block - kLanes.blocks_for(problem.k.rows);
  if (key_block < 0) {
    rotate_rows<kConfig.q_out_type, false>(args, problem.q, ptx::block_index());
  } else if (value_block < 0) {
    rotate_rows<kConfig.k_out_type, kConfig.appends()>(args, problem.k, key_block);
  } else if constexpr (kConfig.appends()) {
    append_values<kConfig.value_dim>(problem, value_block);
  }
}

}  // namespace pagewarp::rope
