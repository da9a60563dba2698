// Finding keys through the page table, and copying rows of Q, K and V with cp.async.
#pragma once

#include "attention/kernels/problem.h"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// Where a key is stored. The page id is not looked at until `check`, so its load can run ahead.
struct KeyPlace {
  int page;
  int slot;  ///< Negative if the request has no such key.

  static PW_INLINE KeyPlace find(const RunArgs& args, const Request& request, int key) {
    if (key >= request.kv_len) return {0, -1};
    if (request.pages == nullptr) return {0, request.kv_start + key};
    const int index = args.page_size.quotient(key);
    return {ptx::load_global(request.pages + index), key - (index * args.page_size.value)};
  }

  /// Whether the key can be read. A page outside the cache is reported.
  [[nodiscard]] PW_INLINE bool check(const RunArgs& args) const {
    if (slot < 0) return false;
    if (static_cast<u32>(page) < static_cast<u32>(args.problem.cache_pages)) return true;
    report(args, kBadPageId);
    return false;
  }
};

/// The places of `kCount` consecutive keys, spread over the lanes of a warp.
template <int kCount>
class KeyPlaces {
 public:
  KeyPlaces() = default;

  PW_INLINE KeyPlaces(const RunArgs& args, const Request& request, int first_key) {
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const int key = first_key + lesser((i * 32) + lane_index(), kCount - 1);
      places_[i] = KeyPlace::find(args, request, key);
    }
  }

  /// Starts copying these keys' rows of `source` into the tile. Missing keys become zeros.
  template <int kRound = 0, class AnyTile, class... Policy>
  PW_INLINE void copy(const RunArgs& args, const KvRows& source, int head, AnyTile tile,
                      int first_row, Policy... policy) const {
    const KeyPlace place = places_[kRound];
    const u8* row = place.check(args) ? source.row(place.page, place.slot, head) : nullptr;
    constexpr int kDone = kRound * 32;
    tile.template copy_rows<lesser(kCount - kDone, 32)>(first_row + kDone, row, policy...);
    if constexpr (kRound + 1 < kRounds) {
      copy<kRound + 1>(args, source, head, tile, first_row, policy...);
    }
  }

 private:
  static constexpr int kRounds = ceil_div(kCount, 32);
  KeyPlace places_[kRounds];
};

/// One warp starts copying `kCount` rows of a wide task's queries. Missing rows become zeros.
template <int kCount>
PW_INLINE void copy_queries(const Problem& problem, const Task& task, QueryTile tile,
                            int first_row) {
  constexpr int kRound = lesser(kCount, 32);
  static_assert(kCount % kRound == 0);
  PW_NO_UNROLL
  for (int row = first_row; row < first_row + kCount; row += kRound) {
    tile.copy_rows<kRound>(row, task.query(problem, task.first_head, row + lane_index()));
  }
}

}  // namespace pagewarp::attn
