// How the value warps fill a stage. Each warp gathers eight of its rows with cp.async, eight lanes
// to a row. Whole steps of a 16-bit cache come by TMA instead, if its pages allow it.
#pragma once

#include "device/ptx/cp_async.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/tma.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "device/warp_arrival.cuh"
#include "mla/kernels/hopper_args.h"
#include "mla/kernels/hopper_loads.cuh"
#include "mla/kernels/hopper_memory.cuh"
#include "mla/kernels/hopper_narrow.cuh"
#include "mla/kernels/problem.h"
#include "mla/kernels/task.cuh"
#include "mla/kernels/widen.cuh"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

/// The page ids or slots of a thread's two rows, or -1 for a row past the keys.
using Entries = Vector<int, 2>;

/// Where a thread's part of a row comes from.
struct RowSource {
  const u8* latent;
  const u8* rope;
  const u8* scales;
  bool exists;
};
using Sources = RowSource[2];

class Filler {
 public:
  explicit PW_INLINE Filler(const HopperArgs& args)
      : args_(args), thread_(ptx::thread_index() - (kScoreWarps * 32)) {
    if constexpr (kWidens) {
      latent_scale_ = ptx::shuffle(cache().latent_scale.get(LoadGlobal{}), 0);
      rope_scale_ = ptx::shuffle(cache().rope_scale.get(LoadGlobal{}), 0);
    }
  }

  /// Makes the thread's index look new. The compiler would otherwise compute all that follows from
  /// it before the loop, and spill it.
  PW_INLINE void refresh() { thread_ = ptx::shuffle_xor(thread_, 0); }

  [[nodiscard]] PW_INLINE int thread() const { return thread_; }
  [[nodiscard]] PW_INLINE bool leads(int warp) const { return thread_ == warp * 32; }

  [[nodiscard]] PW_INLINE Entries look_up(const Load& load) const {
    Entries entries;
    PW_UNROLL
    for (int i = 0; i < 2; ++i) {
      entries.at[i] =
          row(i) < load.keys_left() ? load_entry(cache(), load.pages, load.first_key + row(i)) : -1;
    }
    return entries;
  }

  [[nodiscard]] PW_INLINE bool takes_boxes(const Load& load, LoadKind kind) const {
    return !kWidens && !kConfig.sparse && kind.is(LoadKind::kKeys) && args_.has_maps &&
           load.keys_left() >= kStepKeys;
  }

  /// Does all the arithmetic of a load's copies. The stage's keys must have been scored.
  PW_INLINE void locate(Stage stage, const Load& load, LoadKind kind, Entries entries,
                        Sources& sources) const {
    if (kind.is(LoadKind::kQueries)) {
      locate_queries(block_tasks()[load.task], sources);
    } else if (kind.is(LoadKind::kKeys)) {
      locate_keys(stage, load, entries, sources);
    }
  }

  /// Starts a load by TMA. A page outside the cache is outside the maps too, and reads as zeros.
  PW_INLINE void start_boxes(Stage stage, const Load& load, int page) const {
    ptx::mbarrier_arrive_after_copies(stage.full());
    if (leads(kValueWarps - 1)) {
      const int slot = place_of_key(args_.run, load.first_key, true, page).slot;
      const u64 policy = block_tasks()[load.task].reads_alone != 0 ? ptx::streaming_policy()
                                                                   : ptx::normal_policy();
      ptx::mbarrier_arrive_expecting(stage.full(), StageTile::kBytes);
      ptx::tma_load(stage.tile().base, args_.latent_map, 0, slot, 0, page, stage.full(), policy);
      ptx::tma_load(stage.last_panel().base, args_.rope_map, 0, slot, 0, page, stage.full(),
                    policy);
    } else if ((thread_ & 31) == 0) {
      ptx::mbarrier_arrive(stage.full());
    }
  }

  /// Starts this thread's copies. Without widening, that is all it takes.
  PW_INLINE void start(Stage stage, LoadKind kind, const Sources& sources) const {
    if (kWidens && kind.is(LoadKind::kKeys)) {
      PW_UNROLL
      for (int i = 0; i < 2; ++i) copy_narrow_row(stage.tile(), row(i), sources[i]);
    } else if (kind.is(LoadKind::kQueries | LoadKind::kKeys)) {
      PW_UNROLL
      for (int i = 0; i < 2; ++i) copy_row(stage.tile(), row(i), sources[i]);
    }
    if constexpr (kWidens) {
      ptx::commit_copies();
    } else if (kind.bits != 0) {
      ptx::mbarrier_arrive_after_copies(stage.full());
      if ((thread_ & 31) == 0) ptx::mbarrier_arrive(stage.full());
    }
  }

  /// Widens this thread's part of its row 0 or 1, once the whole warp's copies have landed.
  PW_INLINE void widen_row(Stage stage, int i) const {
    NarrowRow(stage.tile(), row(i), column()).widen_in_place(latent_scale_);
    if constexpr (is_fp8(kConfig.rope_type)) {
      const ptx::SharedAddress rope = stage.tile().chunk(row(i), kRopeChunk + column());
      ptx::store_shared(rope,
                        widen<kConfig.type>(ptx::load_shared<Vector<u32, 2>>(rope), rope_scale_));
    }
  }

  /// With widening, hands over this warp's rows.
  PW_INLINE void publish(Stage stage) const {
    ptx::fence_async_proxy();
    ptx::sync_warp();
    arrive_as_warp(stage.full(), thread_ & 31);
  }

 private:
  [[nodiscard]] PW_INLINE const Cache& cache() const { return args_.run.problem.cache; }
  [[nodiscard]] PW_INLINE int column() const { return thread_ & 7; }
  [[nodiscard]] PW_INLINE int row(int i) const {
    return ((thread_ >> 5) * 8) + ((thread_ >> 3) & 3) + (4 * i);
  }

  PW_INLINE void locate_queries(const Task& task, Sources& sources) const {
    const Problem& problem = args_.run.problem;
    PW_UNROLL
    for (int i = 0; i < 2; ++i) {
      const RowPlace place = task.place_of(problem, row(i));
      sources[i] = {
          .latent = ptx::settled(problem.q.row(place.token, place.head) + (column() * 16)),
          .rope = problem.q_rope.row(place.token, place.head) + (column() * 16),
          .exists = row(i) < task.rows};
    }
  }

  /// `offset_in` gives the row's offset in a part of the cache.
  template <class OffsetIn>
  [[nodiscard]] PW_INLINE RowSource source_of(bool exists, OffsetIn offset_in) const {
    constexpr int kRopeBytes = 8 * element_bytes(kConfig.rope_type);
    const auto row_in = [&](const CacheRows& rows) { return rows.data + offset_in(rows); };
    return {.latent = ptx::settled(row_in(cache().latent) + (kWidens ? 0 : column() * 16)),
            .rope = ptx::settled(row_in(cache().rope) + (column() * kRopeBytes)),
            .scales = row_in(cache().scales),
            .exists = exists};
  }

  PW_INLINE void locate_keys(Stage stage, const Load& load, Entries entries,
                             Sources& sources) const {
    const RunArgs& run = args_.run;
    const auto live = [&](int i) { return kConfig.sparse || row(i) < load.keys_left(); };
    if (is_bad_entry(run, live(0), entries.at[0]) || is_bad_entry(run, live(1), entries.at[1])) {
      report(run, attn::kBadPageId);
    }
    // Wide products are slow while the tensor cores run, and this way needs one for each row.
    if (args_.row_stride != 0) {
      PW_UNROLL
      for (int i = 0; i < 2; ++i) {
        const u32 slot = slot_of_key(cache(), load.first_key + row(i), entries.at[i]);
        const u64 offset = u64{slot} * args_.row_stride;
        sources[i] =
            source_of(is_in_cache(run, entries.at[i]), [&](const CacheRows&) { return offset; });
      }
    } else {
      PW_UNROLL
      for (int i = 0; i < 2; ++i) {
        const KeyPlace place = place_of_entry(run, load.first_key + row(i), entries.at[i]);
        sources[i] = source_of(place.exists, [&](const CacheRows& rows) {
          return rows.offset(place.page, place.slot);
        });
      }
    }
    if constexpr (kConfig.sparse) {
      // Lane 8 r + 4 i speaks for row r + 4 i, and the product gathers those bits in the top byte.
      const u32 bits = ptx::lanes_where((thread_ & 4) == 0 ? sources[0].exists : sources[1].exists);
      if ((thread_ & 31) == 0) {
        ptx::store_shared(stage.key_bits() + (thread_ >> 5),
                          static_cast<u8>(((bits & 0x11111111U) * 0x01020408U) >> 24));
      }
    }
  }

  [[nodiscard]] PW_INLINE bool has_rope(const RowSource& source) const {
    return source.exists && args_.run.problem.q_rope.data != nullptr;
  }

  PW_INLINE void copy_row(StageTile tile, int row, const RowSource& source) const {
    const ptx::SharedAddress to = tile.chunk(row, column());
    PW_UNROLL
    for (int panel = 0; panel < kLatentDim / 64; ++panel) {
      ptx::copy_async(to + (panel * Panel::kBytes), source.latent + (panel * 128), source.exists);
    }
    ptx::copy_async(StageTile::moved(to, 0, kRopeChunk), source.rope, has_rope(source));
  }

  PW_INLINE void copy_narrow_row(StageTile tile, int row, const RowSource& source) const {
    NarrowRow(tile, row, column()).start_copies(source.latent, source.scales, source.exists);
    const ptx::SharedAddress rope = tile.chunk(row, kRopeChunk + column());
    if constexpr (is_fp8(kConfig.rope_type)) {
      ptx::copy_async_half(rope, source.rope, has_rope(source));
    } else {
      ptx::copy_async(rope, source.rope, has_rope(source));
    }
  }

  const HopperArgs& args_;
  int thread_;  ///< Among those of the value warps.
  float latent_scale_ = 1;
  float rope_scale_ = 1;
};

}  // namespace pagewarp::mla
