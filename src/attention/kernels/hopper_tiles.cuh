// How one loading warp of the wide Hopper kernel brings its share of K or V tiles into their ring.
//
// A tile comes by TMA when its pages are whole boxes, and otherwise row by row with cp.async.
#pragma once

#include "attention/kernels/gather.cuh"
#include "attention/kernels/hopper_memory.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/tma.cuh"
#include "device/ring.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

// Below, a warp is number `member` of those that fill a ring.

constexpr int kWarpKeys = kTileKeys / kWarpsPerRing;

/// The places of a warp's boxes of a tile: lane i has box i. If each warp's boxes span the whole
/// tile, the warps take its panels in turn.
class BoxPlaces {
 public:
  BoxPlaces() = default;

  PW_INLINE BoxPlaces(const HopperArgs& args, const Task& task, int first_key, int member)
      : place_(KeyPlace::find(args.run, task,
                              has_box(args) ? first_key + row(args, member) : kMaxKvLen,
                              args.box_keys)) {}

  template <class AnyTile>
  static PW_INLINE int bytes(int member) {
    return ceil_div(AnyTile::kPanels - first_panel(member), kPanelStride) * kSpan * 128;
  }

  template <class AnySide>
  PW_INLINE void start(const HopperArgs& args, const Task& task, int member,
                       ptx::SharedAddress tile, ptx::SharedAddress barrier) const {
    using AnyTile = typename AnySide::StoredTile;
    const int page = place_.check(args.run) ? place_.page : -1;  // Outside the map, it reads zeros.
    if (has_box(args)) {
      PW_NO_UNROLL
      for (int panel = first_panel(member); panel < AnyTile::kPanels; panel += kPanelStride) {
        ptx::tma_load(tile + (panel * AnyTile::kPanelBytes) + (row(args, member) * 128),
                      AnySide::map(args), panel * (128 / element_bytes(AnySide::kStored)),
                      place_.slot, task.first_head, page, barrier);
      }
    }
    ptx::sync_warp();
  }

 private:
  static constexpr int kSpan = kConfig.box_span();
  static constexpr int kPanelStride = kSpan == kTileKeys ? kWarpsPerRing : 1;

  static PW_INLINE int first_panel(int member) { return kPanelStride == 1 ? 0 : member; }
  static PW_INLINE bool has_box(const HopperArgs& args) {
    return lane_index() * args.box_keys < kSpan;
  }
  static PW_INLINE int row(const HopperArgs& args, int member) {
    return (kPanelStride == 1 ? member * kSpan : 0) + (lane_index() * args.box_keys);
  }

  KeyPlace place_;
};

/// The places of a warp's rows of a tile, in rounds of at most one for each lane.
struct RowPlaces {
  static constexpr int kRounds = ceil_div(kWarpKeys, 32);
  static constexpr int kRows = kWarpKeys / kRounds;
  static_assert(kRows * kRounds == kWarpKeys);

  KeyPlace rounds[kRounds];

  RowPlaces() = default;

  PW_INLINE RowPlaces(const HopperArgs& args, const Task& task, int first_key, int member) {
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i)
      rounds[i] = find_keys<kRows>(args.run, task, first_key + first_row(member, i));
  }

  static PW_INLINE int first_row(int member, int round) {
    return (member * kWarpKeys) + (round * kRows);
  }
};

/// A side that is not staged calls `load` for each tile. A staged one calls `stage`, and `deliver`
/// before it stages again. Between the two, the caller closes exactly two groups of copies.
template <class AnySide>
class TileLoader {
 public:
  using StoredTile = typename AnySide::StoredTile;
  using AnyRing = Ring<typename AnySide::OperandTile, kConfig.kv_stages>;

  PW_INLINE TileLoader(const HopperArgs& args, AnyRing ring, Staging staging, int member)
      : args_(args),
        ring_(ring),
        staging_{staging.tile},
        barrier_(staging.barriers + (8 * member)),
        member_(member) {}

  PW_INLINE void load(const Task& task, const BoxPlaces& places, int /*first_key*/) {
    ring_.wait_until_empty();
    const ptx::SharedAddress tile = ring_.tile().base;
    places.start<AnySide>(args_, task, member_, tile,
                          ring_.publish_after(BoxPlaces::bytes<StoredTile>(member_)));
  }

  PW_INLINE void load(const Task& task, const RowPlaces& places, int first_key) {
    ring_.wait_until_empty();
    const StoredTile tile{ring_.tile().base};
    start_rows(task, places, tile);
    ptx::commit_copies();
    ptx::wait_copies<0>();
    finish_rows(tile, first_key);
  }

  PW_INLINE void stage(const Task& task, const BoxPlaces& places) const {
    if (lane_index() == 0)
      ptx::mbarrier_arrive_expecting(barrier_, BoxPlaces::bytes<StoredTile>(member_));
    ptx::sync_warp();
    places.start<AnySide>(args_, task, member_, staging_.base, barrier_);
  }

  PW_INLINE void stage(const Task& task, const RowPlaces& places) {
    start_rows(task, places, staging_);
  }

  template <bool kByBoxes>
  PW_INLINE void deliver(const Task& task, int first_key) {
    ring_.wait_until_empty();
    if constexpr (kByBoxes) {
      ptx::mbarrier_wait(barrier_, parity_);
      parity_ ^= 1;
      clear_stale_rows(task.live, first_key);
    } else {
      ptx::wait_copies<1>();
    }
    // The shuffle stops the compiler from keeping an address for each load in the loader's few
    // registers.
    finish_rows({ptx::shuffle(staging_.base, 0)}, first_key);
  }

 private:
  PW_INLINE void start_rows(const Task& task, const RowPlaces& places, StoredTile tile) {
    PW_UNROLL
    for (int i = 0; i < RowPlaces::kRounds; ++i) {
      rows_[i].start(args_.run, places.rounds[i], task.first_head, tile,
                     RowPlaces::first_row(member_, i));
    }
  }

  PW_INLINE void finish_rows(StoredTile landing, int first_key) {
    PW_UNROLL
    for (int i = 0; i < RowPlaces::kRounds; ++i) {
      const int row = RowPlaces::first_row(member_, i);
      rows_[i].finish(args_.run.problem, landing, ring_.tile(), row, first_key + row);
    }
    ring_.publish();
  }

  /// Zeroes what boxes have brought from beyond the live keys.
  PW_INLINE void clear_stale_rows(KeyRange live, int first_key) const {
    static_assert(!AnySide::kStaged || kWarpKeys <= 32);
    if (AnySide::kMayHoldGarbage || (first_key >= live.begin && first_key + kTileKeys <= live.end))
      return;
    const int row = (member_ * kWarpKeys) + lane_index();
    if (lane_index() < kWarpKeys && (first_key + row < live.begin || first_key + row >= live.end)) {
      PW_NO_UNROLL
      for (int chunk = 0; chunk < 8 * StoredTile::kPanels; ++chunk) {
        ptx::store_shared(staging_.chunk(row, chunk), Vector<u32, 4>{});
      }
    }
  }

  const HopperArgs& args_;
  AnyRing ring_;
  StoredTile staging_;
  ptx::SharedAddress barrier_;
  int member_;
  u32 parity_ = 0;
  RowsInFlight<AnySide, RowPlaces::kRows> rows_[RowPlaces::kRounds];
};

}  // namespace pagewarp::attn
