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

/// Each tile goes through `prepare`, `stage` and `deliver`. A staged side may prepare the next tile
/// before it delivers this one.
template <class AnySide>
class TileLoader {
 public:
  using StoredTile = typename AnySide::StoredTile;
  using AnyRing = Ring<typename AnySide::OperandTile, kConfig.kv_stages>;

  /// This warp is number `member` of those that fill the ring.
  PW_INLINE TileLoader(const HopperArgs& args, const TensorMap& map, AnyRing ring, Staging staging,
                       int member)
      : args_(args), map_(map), ring_(ring), staging_(staging), member_(member) {}

  /// Starts looking up the tile's pages.
  PW_INLINE void prepare(const Task& task, int first_key) {
    first_key_ = first_key;
    by_boxes_ = AnySide::kBoxes && args_.box_keys > 0 && !cuts_box(task);
    if (by_boxes_) {
      const int key = has_box() ? first_key + box_row() : kMaxKvLen;
      places_[0] = KeyPlace::find(args_.run, task, key, args_.box_keys);
    } else {
      PW_UNROLL
      for (int i = 0; i < kRounds; ++i)
        places_[i] = find_keys<kRoundRows>(args_.run, task, first_key + first_row(i));
    }
  }

  /// For a staged side: starts copying the prepared tile, if there is one, into the idle staging
  /// buffer. The two sides call this in turn, and each call closes one group of copies.
  PW_INLINE void stage(const Task& task, bool prepared) {
    if (AnySide::kStaged && prepared) {
      staged_key_ = first_key_;
      staged_by_boxes_ = by_boxes_;
      if (by_boxes_) {
        if (lane_index() == 0) ptx::mbarrier_arrive_expecting(staging_barrier(), box_bytes());
        ptx::sync_warp();
        start_boxes(task, {staging_.tile}, staging_barrier());
      } else {
        start_rows(task, {staging_.tile});
      }
    }
    ptx::commit_copies();
  }

  /// Fills the ring's next stage: with the staged tile, or else with the prepared one.
  PW_INLINE void deliver(const Task& task) {
    ring_.wait_until_empty();
    const ptx::SharedAddress tile = ring_.tile().base;
    if constexpr (AnySide::kStaged) {
      if (staged_by_boxes_) {
        ptx::mbarrier_wait(staging_barrier(), staging_parity_);
        staging_parity_ ^= 1;
      } else {
        ptx::wait_copies<1>();  // The other side has staged since.
      }
      finish_rows({staging_.tile}, staged_key_);
    } else if (by_boxes_) {
      start_boxes(task, {tile}, ring_.publish_after(box_bytes()));
    } else {
      start_rows(task, {tile});
      ptx::commit_copies();
      ptx::wait_copies<0>();
      finish_rows({tile}, first_key_);
    }
  }

 private:
  static constexpr int kWarpRows = kTileKeys / kWarpsPerRing;
  static constexpr int kRounds = ceil_div(kWarpRows, 32);
  static constexpr int kRoundRows = kWarpRows / kRounds;
  static_assert(kRoundRows * kRounds == kWarpRows);

  // Boxes span kBoxSpan rows between them. If that is the whole tile, warps take panels in turn.
  static constexpr int kBoxSpan = kConfig.box_span();
  static constexpr int kPanelStride = kBoxSpan == kTileKeys ? kWarpsPerRing : 1;

  [[nodiscard]] PW_INLINE int first_row(int round) const {
    return (member_ * kWarpRows) + (round * kRoundRows);
  }
  [[nodiscard]] PW_INLINE int first_panel() const { return kPanelStride == 1 ? 0 : member_; }

  /// Lane i loads box i.
  [[nodiscard]] PW_INLINE bool has_box() const { return lane_index() * args_.box_keys < kBoxSpan; }
  [[nodiscard]] PW_INLINE int box_row() const {
    return (kPanelStride == 1 ? first_row(0) : 0) + (lane_index() * args_.box_keys);
  }
  [[nodiscard]] PW_INLINE int box_bytes() const {
    return ceil_div(StoredTile::kPanels - first_panel(), kPanelStride) * kBoxSpan * 128;
  }

  [[nodiscard]] PW_INLINE ptx::SharedAddress staging_barrier() const {
    return staging_.barriers + (8 * member_);
  }

  /// Whether a box of the tile would bring values that are not live along with some that are.
  /// Such a key only makes a score that is then hidden, but a weight of 0 times NaN is NaN.
  [[nodiscard]] PW_INLINE bool cuts_box(const Task& task) const {
    if constexpr (AnySide::kMayHoldGarbage) return false;
    return (first_key_ < task.live.begin && task.live.begin % args_.box_keys != 0) ||
           (first_key_ + kTileKeys > task.live.end && task.live.end % args_.box_keys != 0);
  }

  PW_INLINE void start_boxes(const Task& task, StoredTile tile, ptx::SharedAddress barrier) const {
    if (has_box()) {
      // A page outside the map reads as zeros.
      const int page = places_[0].check(args_.run) ? places_[0].page : -1;
      for (int panel = first_panel(); panel < StoredTile::kPanels; panel += kPanelStride) {
        ptx::tma_load(tile.base + (panel * StoredTile::kPanelBytes) + (box_row() * 128), map_,
                      panel * (128 / element_bytes(AnySide::kStored)), places_[0].slot,
                      task.first_head, page, barrier);
      }
    }
    ptx::sync_warp();
  }

  PW_INLINE void start_rows(const Task& task, StoredTile tile) {
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i)
      rows_[i].start(args_.run, places_[i], task.first_head, tile, first_row(i));
  }

  PW_INLINE void finish_rows(StoredTile landing, int first_key) {
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      rows_[i].finish(args_.run.problem, landing, ring_.tile(), first_row(i),
                      first_key + first_row(i));
    }
    ring_.publish();
  }

  const HopperArgs& args_;
  const TensorMap& map_;
  AnyRing ring_;
  Staging staging_;
  int member_;

  int first_key_ = 0;
  bool by_boxes_ = false;
  KeyPlace places_[kRounds];

  int staged_key_ = 0;
  bool staged_by_boxes_ = false;
  u32 staging_parity_ = 0;
  RowsInFlight<AnySide, kRoundRows> rows_[kRounds];
};

}  // namespace pagewarp::attn
