// The loading warpgroup of the wide Hopper kernel: two warps load K, and two load Q and V.
//
// A tile comes by TMA when it is used as it is stored and its pages are whole boxes. Otherwise each
// warp copies half of its rows with cp.async, and converts them if need be.
#pragma once

#include "attention/kernels/gather.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/tma.cuh"
#include "device/ring.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

constexpr int kWarpsPerRing = 2;

using QueryRing = Ring<QueryTile, kConfig.query_stages>;
using KeyRing = Ring<KeyTile, kConfig.kv_stages>;
using ValueRing = Ring<ValueTile, kConfig.kv_stages>;

struct SharedMemory {
  static constexpr int kKeysAt = QueryRing::kTileBytes;
  static constexpr int kValuesAt = kKeysAt + KeyRing::kTileBytes;
  static constexpr int kKeyStagingAt = kValuesAt + ValueRing::kTileBytes;
  static constexpr int kValueStagingAt = kKeyStagingAt + Keys::kStagingBytes;
  static constexpr int kQueryBarriersAt = kValueStagingAt + Values::kStagingBytes;
  static constexpr int kKeyBarriersAt = kQueryBarriersAt + QueryRing::kBarrierBytes;
  static constexpr int kValueBarriersAt = kKeyBarriersAt + KeyRing::kBarrierBytes;
  static_assert(kValueBarriersAt + ValueRing::kBarrierBytes == kConfig.shared_bytes());

  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  ptx::SharedAddress key_staging;
  ptx::SharedAddress value_staging;

  explicit PW_INLINE SharedMemory(ptx::SharedAddress base)
      : queries(base, base + kQueryBarriersAt),
        keys(base + kKeysAt, base + kKeyBarriersAt),
        values(base + kValuesAt, base + kValueBarriersAt),
        key_staging(base + kKeyStagingAt),
        value_staging(base + kValueStagingAt) {}
};

/// One of the two warps (`member` 0 and 1) that fill the ring of `Keys` or of `Values`.
template <class AnySide>
class TileLoader {
 public:
  using OperandTile = typename AnySide::OperandTile;
  using AnyRing = Ring<OperandTile, kConfig.kv_stages>;

  PW_INLINE TileLoader(const HopperArgs& args, const TensorMap& map, AnyRing ring,
                       ptx::SharedAddress staging, int member)
      : args_(args.run),
        map_(map),
        box_keys_(args.box_keys),
        ring_(ring),
        staging_{staging},
        member_(member) {}

  /// Loads every tile of a task that has some. If `live_only`, no key that is not live gets into a
  /// tile. `meanwhile` runs before the first tile is waited for.
  template <class Work>
  PW_INLINE void load(const Task& task, bool live_only, Work meanwhile) {
    if constexpr (AnySide::kStaged) {
      load_through_staging(task, meanwhile);
    } else {
      meanwhile();
      const bool has_boxes = !AnySide::kConverted && box_keys_ > 0;
      const bool ragged_begin = has_boxes && live_only && task.live.begin % box_keys_ != 0;
      const bool ragged_end = has_boxes && live_only && task.live.end % box_keys_ != 0;
      PW_NO_UNROLL
      for (int step = 0; step < task.steps.count; step = task.next_step(args_.problem, step + 1)) {
        const int key = task.first_key(step);
        const bool cuts_box = (ragged_begin && key < task.live.begin) ||
                              (ragged_end && key + kTileKeys > task.live.end);
        if (has_boxes && !cuts_box) {
          load_boxes(task, key);
        } else {
          load_rows(task, key);
        }
      }
    }
  }

 private:
  static constexpr int kWarpRows = kTileKeys / kWarpsPerRing;
  static constexpr int kRounds = ceil_div(kWarpRows, 32);
  static constexpr int kRoundRows = kWarpRows / kRounds;
  static_assert(kRoundRows * kRounds == kWarpRows);
  using Rows = RowsInFlight<AnySide, kRoundRows>;

  [[nodiscard]] PW_INLINE int first_row(int round) const {
    return (member_ * kWarpRows) + (round * kRoundRows);
  }

  PW_INLINE void find(const Task& task, int first_key, KeyPlace (&places)[kRounds]) const {
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i)
      places[i] = find_keys<kRoundRows>(args_, task, first_key + first_row(i));
  }

  /// Lane i loads box i, and the two warps take the panels in turn.
  PW_INLINE void load_boxes(const Task& task, int first_key) {
    const int row = lane_index() * box_keys_;
    const bool has_box = row < kTileKeys;
    const KeyPlace place =
        KeyPlace::find(args_, task, has_box ? first_key + row : kMaxKvLen, box_keys_);
    const int page = place.check(args_) ? place.page : -1;  // Outside the map, so it reads zeros.

    ring_.wait_until_empty();
    const ptx::SharedAddress target = ring_.tile().base + (row * 128);
    const int panels = (OperandTile::kPanels + 1 - member_) / kWarpsPerRing;
    const ptx::SharedAddress barrier = ring_.publish_after(panels * OperandTile::kPanelBytes);
    if (has_box) {
      for (int panel = member_; panel < OperandTile::kPanels; panel += kWarpsPerRing) {
        ptx::tma_load(target + (panel * OperandTile::kPanelBytes), map_,
                      panel * (128 / element_bytes(AnySide::kStored)), place.slot, task.first_head,
                      page, barrier);
      }
    }
    ptx::sync_warp();
  }

  PW_INLINE void load_rows(const Task& task, int first_key) {
    KeyPlace places[kRounds];
    find(task, first_key, places);
    ring_.wait_until_empty();
    const OperandTile tile = ring_.tile();
    Rows rows[kRounds];
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i)
      rows[i].start(args_, places[i], task.first_head, {tile.base}, first_row(i));
    ptx::commit_copies();
    ptx::wait_copies<0>();
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      rows[i].finish(args_.problem, {tile.base}, tile, first_row(i), first_key + first_row(i));
    }
    ring_.publish();
  }

  /// As soon as a round of rows has been widened, the next tile's take its place in the staging
  /// buffer, and arrive while the other round is widened.
  template <class Work>
  PW_INLINE void load_through_staging(const Task& task, Work meanwhile) {
    KeyPlace places[kRounds];
    Rows rows[kRounds];
    find(task, task.first_key(0), places);
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      rows[i].start(args_, places[i], task.first_head, staging_, first_row(i));
      ptx::commit_copies();
    }
    meanwhile();

    PW_NO_UNROLL
    for (int step = 0; step < task.steps.count;) {
      const int first_key = task.first_key(step);
      step = task.next_step(args_.problem, step + 1);
      const bool has_next = step < task.steps.count;
      find(task, has_next ? task.first_key(step) : kMaxKvLen, places);
      ring_.wait_until_empty();
      PW_UNROLL
      for (int i = 0; i < kRounds; ++i) {
        ptx::wait_copies<kRounds - 1>();
        rows[i].finish(args_.problem, staging_, ring_.tile(), first_row(i),
                       first_key + first_row(i));
        if (i == kRounds - 1) ring_.publish();
        if (has_next) rows[i].start(args_, places[i], task.first_head, staging_, first_row(i));
        ptx::commit_copies();
      }
    }
  }

  const RunArgs& args_;
  const TensorMap& map_;
  int box_keys_;
  AnyRing ring_;
  typename AnySide::StoredTile staging_;
  int member_;
};

PW_INLINE void load_keys(const HopperArgs& args, const SharedMemory& memory, int member) {
  TileLoader<Keys> loader(args, args.k_map, memory.keys, memory.key_staging, member);
  for_each_task(args.run, [&](const Task& task) {
    if (task.steps.count > 0) loader.load(task, /*live_only=*/false, [] {});
  });
}

PW_INLINE void load_queries_and_values(const HopperArgs& args, const SharedMemory& memory,
                                       int member) {
  constexpr int kRows = kTileRows / kWarpsPerRing;
  QueryRing queries = memory.queries;
  TileLoader<Values> loader(args, args.v_map, memory.values, memory.value_staging, member);
  for_each_task(args.run, [&](const Task& task) {
    if (task.steps.count == 0) return;
    // A stale key only makes a score that is then hidden, but a weight of 0 times NaN is NaN.
    loader.load(task, /*live_only=*/true, [&] {
      queries.wait_until_empty();
      copy_queries<kRows>(args.run.problem, task, task.first_head, queries.tile(), member * kRows);
      ptx::commit_copies();
      ptx::wait_copies<0>();
      queries.publish();
    });
  });
}

}  // namespace pagewarp::attn
