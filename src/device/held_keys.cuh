// Up to 16 order keys in the registers of each thread of a block.
#pragma once

#include "device/block_scan.cuh"
#include "device/order_key.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/score_row.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp {

/// Thread t holds entries `t * size()` and up of a list. Entries that it lacks are kNoKey.
struct HeldKeys {
  static constexpr int kMaxFours = 4;
  static constexpr int kMaxSize = 4 * kMaxFours;

  u32 keys[kMaxSize];
  int fours;  ///< The same in every thread.

  /// The fewest that hold `count` entries, or all.
  static PW_INLINE int fours_for(int count, int threads) {
    int fours = 1;
    PW_UNROLL
    for (int i = 1; i < kMaxFours; ++i) fours += count > 4 * i * threads ? 1 : 0;
    return fours;
  }

  /// Entry e is place e of a row that fits. `buffer` has room for kMaxSize scores a thread.
  template <Element kType>
  static PW_INLINE HeldKeys of_row(const ScoreRow<kType>& row, ptx::SharedAddress buffer,
                                   int threads) {
    using Row = ScoreRow<kType>;
    constexpr int kWarpPlaces = 32 * kMaxSize;
    const int warp_place = warp_index() * kWarpPlaces;
    row.template copy_span<kWarpPlaces * Row::kBytes>(warp_place,
                                                      buffer + (warp_place * Row::kBytes));
    ptx::commit_copies();
    HeldKeys held{{}, fours_for(row.end, threads)};
    const int place = held.first_entry();
    ptx::wait_copies<0>();
    ptx::sync_block();
    held.set_from<kType>(
        [&](int four) { return buffer + Row::swizzle((place + (4 * four)) * Row::kBytes); });
    if (!row.has(place, held.size())) held.keep(row.places_from(place));
    return held;
  }

  /// Of a list in shared memory that has room for kMaxSize entries a thread.
  static PW_INLINE HeldKeys of_list(SharedArray<u32> list, int count, int threads) {
    HeldKeys held{{}, fours_for(count, threads)};
    const int own = count - held.first_entry();
    held.for_each_four([&](int four) {
      const auto keys =
          ptx::load_shared<Vector<u32, 4>>(list.address(held.first_entry() + (4 * four)));
      PW_UNROLL
      for (int i = 0; i < 4; ++i) {
        held.keys[(4 * four) + i] = (4 * four) + i < own ? keys.at[i] : kNoKey;
      }
    });
    return held;
  }

  [[nodiscard]] PW_INLINE int size() const { return 4 * fours; }
  [[nodiscard]] PW_INLINE int first_entry() const { return ptx::thread_index() * size(); }

  template <class Visit>
  PW_INLINE void for_each_four(Visit visit) const {
    PW_UNROLL
    for (int four = 0; four < kMaxFours; ++four) {
      if (four > 0 && four >= fours) break;
      visit(four);
    }
  }

  template <class Visit>
  PW_INLINE void for_each_index(Visit visit) const {
    for_each_four([&](int four) {
      PW_UNROLL
      for (int i = 0; i < 4; ++i) visit((4 * four) + i);
    });
  }

  template <class Visit>
  PW_INLINE void for_each_key(u32 /*low*/, u32 /*high*/, Visit visit) const {
    for_each_index([&](int i) { visit(keys[i]); });
  }

  /// Each four of scores is in shared memory at `address_of(four)`.
  template <Element kType, class AddressOf>
  PW_INLINE void set_from(AddressOf address_of) {
    using Row = ScoreRow<kType>;
    for_each_four([&](int four) {
      const auto scores = ptx::load_shared<typename Row::Four>(address_of(four));
      PW_UNROLL
      for (int i = 0; i < 4; ++i)
        keys[(4 * four) + i] = OrderKey<kType>::of(Row::bits_in(scores, i));
    });
  }

  PW_INLINE void keep(u32 mask) {
    for_each_index([&](int i) { keys[i] = (mask >> i & 1) != 0 ? keys[i] : kNoKey; });
  }
};

}  // namespace pagewarp
