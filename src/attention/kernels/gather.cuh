// Finding keys through the page table, and bringing rows of Q, K and V to shared memory.
// Whole warps call everything here but KeyPlace's members.
#pragma once

#include "attention/kernels/convert_rows.cuh"
#include "attention/kernels/problem.h"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// Where a key is stored. The page id is not looked at until `check`, so its load can run ahead.
struct KeyPlace {
  int page = 0;
  int slot = -1;  ///< Negative if the key is not to be read.

  /// The place of the first of `count` keys, unless none of them is live.
  static PW_INLINE KeyPlace find(const RunArgs& args, const Task& task, int key, int count = 1) {
    const bool live = key < task.live.end && key + count > task.live.begin;
    const int index = args.page_size.quotient(key);
    const bool listed = live && task.request.pages != nullptr;
    return {listed ? ptx::load_global(task.request.pages + index) : 0,
            live ? task.request.kv_start + (key - (index * args.page_size.value)) : -1};
  }

  [[nodiscard]] PW_INLINE bool in_cache(const RunArgs& args) const {
    return static_cast<u32>(page) < static_cast<u32>(args.problem.cache_pages);
  }

  /// Whether the key can be read. A page outside the cache is reported.
  [[nodiscard]] PW_INLINE bool check(const RunArgs& args) const {
    const bool known = in_cache(args);
    if (slot >= 0 && !known) report(args, kBadPageId);
    return slot >= 0 && known;
  }
};

/// Lane i finds the i-th of `kCount` keys.
template <int kCount>
PW_INLINE KeyPlace find_keys(const RunArgs& args, const Task& task, int first_key) {
  return KeyPlace::find(args, task, first_key + lesser(lane_index(), kCount - 1));
}

/// Up to 32 rows of `Keys` or `Values` on their way into a tile.
template <class AnySide, int kCount>
class RowsInFlight {
 public:
  using StoredTile = typename AnySide::StoredTile;
  using OperandTile = typename AnySide::OperandTile;

  /// Starts copying the rows at the lanes' places. Missing ones become zeros.
  template <class... Policy>
  PW_INLINE void start(const RunArgs& args, KeyPlace place, int head, StoredTile landing,
                       int first_row, Policy... policy) {
    const bool readable = place.check(args);
    if constexpr (AnySide::kScaled) {
      const KvRows& scales = AnySide::scales(args.problem).entries;
      const auto* entry = reinterpret_cast<const float*>(scales.row(place.page, place.slot, head));
      scale_ = readable ? ptx::load_global(entry) : 0.0F;
    }
    const u8* row =
        readable ? AnySide::rows(args.problem).row(place.page, place.slot, head) : nullptr;
    landing.template copy_rows<kCount>(first_row, row, policy...);
  }

  /// Call it once every lane has waited for its copies. Unless the side is staged, the two tiles
  /// are the same.
  PW_INLINE void finish(const Problem& problem, StoredTile landing, OperandTile tile, int first_row,
                        int first_key) const {
    if constexpr (AnySide::kConverted) {
      ptx::sync_warp();
      const RowFacts facts{scale_ * AnySide::scales(problem).value, first_key + lane_index()};
      Converter<AnySide>::template run<kCount>(problem, TileRows(landing, first_row), facts, tile,
                                               first_row);
      ptx::sync_warp();
    }
  }

 private:
  float scale_ = 0;
};

/// Starts bringing `kCount` rows of a task's queries into a tile. Missing rows become zeros.
template <int kCount, class AnyTile>
PW_INLINE void copy_queries(const Problem& problem, const Task& task, int kv_head, AnyTile tile,
                            int first_row) {
  constexpr int kRound = lesser(kCount, 32);
  static_assert(kCount % kRound == 0);
  PW_NO_UNROLL
  for (int row = first_row; row < first_row + kCount; row += kRound) {
    const u8* query = task.query(problem, kv_head, row + lane_index());
    if constexpr (Queries::kConverted) {
      const int position =
          task.positions.of(task.token_of(problem, row + lane_index()), LoadGlobal{});
      Converter<Queries>::run<kRound>(problem, GlobalRows(query), {1, position}, tile, row);
    } else {
      tile.template copy_rows<kRound>(row, query);
    }
  }
}

}  // namespace pagewarp::attn
