// How the value warps fill a stage. Each warp gathers eight of its rows with cp.async, eight lanes
// to a row. FP8 lands where its widened form will be, and each thread widens what it has copied.
#pragma once

#include "device/ptx/cp_async.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/tma.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "mla/kernels/hopper_memory.cuh"
#include "mla/kernels/problem.h"
#include "mla/kernels/task.cuh"
#include "mla/kernels/widen.cuh"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

constexpr int kScaleGroups = kLatentDim / kScaleGroup;

/// Writes the record of load number `index`. One thread calls it.
PW_INLINE void plan_load(const RunArgs& args, int index) {
  Load load = Stage(index - 1).load();
  if (index > 0 && !load.is_end() && !load.is_last()) {
    ++load.step;
  } else if (index == 0 || !load.is_end()) {
    const Stretch stretch = Stretch::of(args, args.team_size.quotient(ptx::block_index()));
    load.group = index == 0 ? stretch.begin.group - 1 : load.group;
    load.task.rows = 0;
    PW_NO_UNROLL
    while (load.task.rows == 0 && ++load.group < stretch.end_group()) {
      load.task = Task::of(args, stretch, load.group);
    }
    load.step = load.task.first_step - 1;
  }
  ptx::store_shared(Stage(index).record(), load);
}

/// The first of this warp's rows.
PW_INLINE int first_filled_row() { return ((ptx::thread_index() >> 5) - kScoreWarps) * 8; }

/// A lane looks up one key of its warp's, and copies parts of two others.
PW_INLINE int lookup_key(const Load& load) {
  return (load.step * kStepKeys) + first_filled_row() + (lane_index() & 7);
}
PW_INLINE int copied_row(int i) { return (lane_index() >> 3) + (4 * i); }

PW_INLINE bool is_live(const Load& load) {
  return !load.is_end() && load.has_keys() && lookup_key(load) < load.task.kv_len;
}

/// The page id or slot of this lane's key.
PW_INLINE int look_up(const Problem& problem, const Load& load) {
  return is_live(load) ? load_entry(problem.cache, load.task.pages, lookup_key(load)) : -1;
}

/// Three stages are too few to cover the latency of memory, so keys go to L2 a step earlier.
PW_INLINE void prefetch_keys(const RunArgs& args, const Load& load, int entry) {
  constexpr int kLatentBytes = kLatentDim * element_bytes(kConfig.latent_type);
  const Cache& cache = args.problem.cache;
  const KeyPlace place = place_of_key(args, lookup_key(load), is_live(load), entry);
  if (!place.exists) return;
  const u8* latent = cache.latent.row(place.page, place.slot);
  PW_UNROLL
  for (int byte = 0; byte < kLatentBytes; byte += 512) {
    ptx::prefetch_line(latent + byte + ((lane_index() >> 3) * 128));
  }
  if (lane_index() < 16 && cache.rope.data != nullptr) {
    constexpr int kLastByte = (kRopeDim * element_bytes(kConfig.rope_type)) - 1;
    ptx::prefetch_line(cache.rope.row(place.page, place.slot) + (lane_index() < 8 ? 0 : kLastByte));
  }
}

PW_INLINE void copy_chunk(ptx::SharedAddress to, const u8* from, bool exists) {
  if constexpr ((kConfig.variant & 4) != 0) {
    ptx::copy_async(to, from, exists, ptx::streaming_policy());
  } else {
    ptx::copy_async(to, from, exists);
  }
}

/// This lane's chunk of each panel of a 16-bit row.
PW_INLINE void copy_latent(StageTile tile, int row, const u8* source, bool exists) {
  const ptx::SharedAddress to = tile.chunk(row, lane_index() & 7);
  PW_UNROLL
  for (int panel = 0; panel < kLatentDim / 64; ++panel) {
    copy_chunk(to + (panel * Panel::kBytes), source + ((lane_index() & 7) * 16) + (panel * 128),
               exists);
  }
}

template <Element kType>
PW_INLINE void copy_rope(StageTile tile, int row, const u8* source, bool exists) {
  const int column = lane_index() & 7;
  const ptx::SharedAddress to = tile.chunk(row, kRopeChunk + column);
  if constexpr (is_fp8(kType)) {
    ptx::copy_async_half(to, source + (column * 8), exists);
  } else {
    copy_chunk(to, source + (column * 16), exists);
  }
}

/// A lane's 16 bytes of a scale group become two chunks. It keeps them in this one, chosen so that
/// a row's lanes use different banks. The row's scales wait in the other chunk of the first group.
PW_INLINE ptx::SharedAddress narrow_chunk(StageTile tile, int row) {
  const int column = lane_index() & 7;
  return tile.chunk(row, (2 * column) + (column >> 2));
}

PW_INLINE void copy_narrow_latent(const Cache& cache, StageTile tile, int row, KeyPlace place) {
  const ptx::SharedAddress to = narrow_chunk(tile, row);
  const u8* source = cache.latent.row(place.page, place.slot) + ((lane_index() & 7) * 16);
  PW_UNROLL
  for (int group = 0; group < kScaleGroups; ++group) {
    copy_chunk(to + (2 * group * Panel::kBytes), source + (group * kScaleGroup), place.exists);
  }
  if constexpr (kConfig.group_scales) {
    copy_chunk(to ^ 16, cache.scales.row(place.page, place.slot), place.exists);
  }
}

PW_INLINE void copy_queries(const Problem& problem, Stage stage, const Task& task) {
  PW_NO_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int row = first_filled_row() + copied_row(i);
    const RowPlace place = task.place_of(problem, row);
    copy_latent(stage.tile(), row, problem.q.row(place.token, place.head), row < task.rows);
    copy_rope<kConfig.type>(stage.tile(), row, problem.q_rope.row(place.token, place.head),
                            row < task.rows && problem.q_rope.data != nullptr);
  }
}

PW_INLINE void copy_keys(const RunArgs& args, Stage stage, const Load& load, int entry) {
  const Cache& cache = args.problem.cache;
  const KeyPlace mine = place_of_key(args, lookup_key(load), is_live(load), entry);
  if constexpr (kConfig.sparse) {
    const u32 bits = ptx::lanes_where(mine.exists);
    if (lane_index() == 0) {
      ptx::store_shared(stage.key_bits() + (first_filled_row() / 8), static_cast<u8>(bits));
    }
  }
  PW_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int row = first_filled_row() + copied_row(i);
    const int page = ptx::shuffle(mine.exists ? mine.page : -1, copied_row(i));
    const KeyPlace place{page, ptx::shuffle(mine.slot, copied_row(i)), page >= 0};
    if constexpr (kWidens) {
      copy_narrow_latent(cache, stage.tile(), row, place);
    } else {
      copy_latent(stage.tile(), row, cache.latent.row(place.page, place.slot), place.exists);
    }
    copy_rope<kConfig.rope_type>(stage.tile(), row, cache.rope.row(place.page, place.slot),
                                 place.exists && cache.rope.data != nullptr);
  }
}

/// Starts this warp's copies. `entry` is from `look_up`. Without widening, that is all it takes.
PW_INLINE void start_fill(const RunArgs& args, Stage stage, int entry) {
  const Load load = stage.load();
  if (!load.is_end() && load.has_keys()) {
    copy_keys(args, stage, load, entry);
  } else if (!load.is_end()) {
    copy_queries(args.problem, stage, load.task);
  }
  if constexpr (kWidens) {
    ptx::commit_copies();
  } else {
    ptx::mbarrier_arrive_after_copies(stage.full());
    if (lane_index() == 0) ptx::mbarrier_arrive(stage.full());
  }
}

template <class Widen>
PW_INLINE void widen_groups(ptx::SharedAddress first, const Vector<float, 4>& scales, Widen widen) {
  using Bytes = Vector<u32, 2>;
  const ptx::SharedAddress own_half = first + ((lane_index() & 4) * 2);
  Bytes bytes[2] = {ptx::load_shared<Bytes>(own_half), ptx::load_shared<Bytes>(own_half ^ 8)};
  PW_UNROLL
  for (int group = 0; group < kScaleGroups; ++group) {
    const int offset = 2 * group * Panel::kBytes;
    const Bytes now[2] = {bytes[0], bytes[1]};
    if (group + 1 < kScaleGroups) {
      bytes[0] = ptx::load_shared<Bytes>(own_half + offset + (2 * Panel::kBytes));
      bytes[1] = ptx::load_shared<Bytes>((own_half ^ 8) + offset + (2 * Panel::kBytes));
    }
    ptx::store_shared(first + offset, widen(now[0], scales.at[group]));
    ptx::store_shared((first ^ 16) + offset, widen(now[1], scales.at[group]));
  }
}

PW_INLINE void widen_row(const Cache& cache, StageTile tile, int row) {
  const ptx::SharedAddress first = narrow_chunk(tile, row);
  Vector<float, 4> scales{{1, 1, 1, 1}};
  if constexpr (kConfig.group_scales) scales = ptx::load_shared<Vector<float, 4>>(first ^ 16);
  const float common = cache.latent_scale.get(LoadGlobal{});
  bool all_short = kConfig.type == Element::kBF16;
  PW_UNROLL
  for (float& scale : scales.at) {
    scale *= common;
    all_short = all_short && is_short_scale(scale);
  }
  if (all_short) {
    widen_groups(first, scales, [](auto bytes, float scale) { return widen_short(bytes, scale); });
  } else {
    widen_groups(first, scales,
                 [](auto bytes, float scale) { return widen<kConfig.type>(bytes, scale); });
  }
  if constexpr (is_fp8(kConfig.rope_type)) {
    const ptx::SharedAddress rope = tile.chunk(row, kRopeChunk + (lane_index() & 7));
    ptx::store_shared(rope, widen<kConfig.type>(ptx::load_shared<Vector<u32, 2>>(rope),
                                                cache.rope_scale.get(LoadGlobal{})));
  }
}

/// With widening, ends the fill that was started last.
PW_INLINE void finish_fill(const Cache& cache, Stage stage) {
  ptx::wait_copies<0>();
  const Load load = stage.load();
  if (!load.is_end() && load.has_keys()) {
    PW_NO_UNROLL
    for (int i = 0; i < 2; ++i) widen_row(cache, stage.tile(), first_filled_row() + copied_row(i));
  }
  ptx::fence_async_proxy();
  ptx::sync_warp();
  if (lane_index() == 0) ptx::mbarrier_arrive(stage.full());
}

}  // namespace pagewarp::mla
