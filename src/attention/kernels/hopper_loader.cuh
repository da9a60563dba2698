// The loading warpgroup of the wide Hopper kernel: two warps load K, and two load Q and V.
//
// A tile comes by TMA when pages are whole boxes, and otherwise row by row with cp.async.
#pragma once

#include "attention/kernels/gather.cuh"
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
using KeyRing = Ring<KeyTile, kConfig.key_stages>;
using ValueRing = Ring<ValueTile, kConfig.value_stages>;

struct Rings {
  static constexpr int kKeysAt = QueryRing::kTileBytes;
  static constexpr int kValuesAt = kKeysAt + KeyRing::kTileBytes;
  static constexpr int kQueryBarriersAt = kValuesAt + ValueRing::kTileBytes;
  static constexpr int kKeyBarriersAt = kQueryBarriersAt + QueryRing::kBarrierBytes;
  static constexpr int kValueBarriersAt = kKeyBarriersAt + KeyRing::kBarrierBytes;
  static_assert(kValueBarriersAt + ValueRing::kBarrierBytes == kConfig.shared_bytes());

  QueryRing queries;
  KeyRing keys;
  ValueRing values;

  explicit PW_INLINE Rings(ptx::SharedAddress base)
      : queries(base, base + kQueryBarriersAt),
        keys(base + kKeysAt, base + kKeyBarriersAt),
        values(base + kValuesAt, base + kValueBarriersAt) {}
};

template <class AnyRing>
PW_INLINE void publish_copies(AnyRing& ring) {
  ptx::commit_copies();
  ptx::wait_copies<0>();
  ring.publish();
}

/// Lane i loads box i, and the ring's two warps (`member` 0 and 1) take the panels in turn.
template <class AnyRing>
PW_INLINE void load_boxes(const HopperArgs& args, const Task& task, const TensorMap& map,
                          AnyRing& ring, int first_key, int member) {
  using AnyTile = decltype(ring.tile());
  const int row = lane_index() * args.box_keys;
  const bool has_box = row < kTileKeys;
  const KeyPlace place =
      KeyPlace::find(args.run, task.request, has_box ? first_key + row : kMaxKvLen);
  const int page = place.check(args.run) ? place.page : -1;  // Outside the map, so it reads zeros.

  ring.wait_until_empty();
  const ptx::SharedAddress target = ring.tile().base + (row * 128);
  const int panels = (AnyTile::kPanels + 1 - member) / kWarpsPerRing;
  const ptx::SharedAddress barrier = ring.publish_after(panels * AnyTile::kPanelBytes);
  if (has_box) {
    for (int panel = member; panel < AnyTile::kPanels; panel += kWarpsPerRing) {
      ptx::tma_load(target + (panel * AnyTile::kPanelBytes), map,
                    panel * (128 / element_bytes(kType)), place.slot, task.first_head, page,
                    barrier);
    }
  }
  ptx::sync_warp();
}

template <class AnyRing>
PW_INLINE void load_rows(const RunArgs& args, const Task& task, const KvRows& source, AnyRing& ring,
                         int first_key, int member) {
  constexpr int kRows = kTileKeys / kWarpsPerRing;
  const KeyPlaces<kRows> places(args, task.request, first_key + (member * kRows));
  ring.wait_until_empty();
  places.copy(args, source, task.first_head, ring.tile(), member * kRows);
  publish_copies(ring);
}

PW_INLINE void load_keys(const HopperArgs& args, KeyRing ring, int member) {
  for_each_task(args.run, [&](const Task& task) {
    PW_NO_UNROLL
    for (int step = 0; step < task.steps.count; ++step) {
      if (args.box_keys > 0) {
        load_boxes(args, task, args.k_map, ring, task.first_key(step), member);
      } else {
        load_rows(args.run, task, args.run.problem.k, ring, task.first_key(step), member);
      }
    }
  });
}

PW_INLINE void load_queries_and_values(const HopperArgs& args, QueryRing queries, ValueRing values,
                                       int member) {
  for_each_task(args.run, [&](const Task& task) {
    if (task.steps.count == 0) return;
    constexpr int kRows = kTileRows / kWarpsPerRing;
    queries.wait_until_empty();
    copy_queries<kRows>(args.run.problem, task, queries.tile(), member * kRows);
    publish_copies(queries);

    // A box that reaches past the request's end would bring stale values, and 0 * NaN is NaN.
    const int kv_len = task.request.kv_len;
    const bool ends_inside_box = args.box_keys > 0 && kv_len % args.box_keys != 0;
    PW_NO_UNROLL
    for (int step = 0; step < task.steps.count; ++step) {
      const int first_key = task.first_key(step);
      if (args.box_keys > 0 && !(ends_inside_box && first_key + kTileKeys > kv_len)) {
        load_boxes(args, task, args.v_map, values, first_key, member);
      } else {
        load_rows(args.run, task, args.run.problem.v, values, first_key, member);
      }
    }
  });
}

}  // namespace pagewarp::attn
