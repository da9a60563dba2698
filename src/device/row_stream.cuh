// Streams a row of scores through shared memory, in chunks of 1024 places.
//
// The warps of a block take the chunks in turn, each through a ring of its own, and never meet. A
// chunk is copied by coalesced cp.async and swizzled, so that each lane reads a run of 32 adjacent
// scores with no bank conflict.
#pragma once

#include "device/each_bit.cuh"
#include "device/order_key.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/score_row.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp {

constexpr int kRunPlaces = 32;
constexpr int kChunkPlaces = 32 * kRunPlaces;

/// One lane's part of a chunk that has landed.
template <Element kType>
struct ScoreRun {
  using Row = ScoreRow<kType>;

  ptx::SharedAddress swizzled;
  int place;   ///< Of its first score.
  u32 in_row;  ///< Bit i says whether score i is part of the row. The others hold anything.

  [[nodiscard]] PW_INLINE u32 bits(int i) const {
    if constexpr (Row::kBytes == 4) return ptx::load_shared<u32>(swizzled ^ (i * 4));
    return ptx::load_shared<u16>(swizzled ^ (i * 2));
  }

  /// Calls `visit(i, bits)` for all 32.
  template <class Visit>
  PW_INLINE void for_each(Visit visit) const {
    PW_UNROLL
    for (int first = 0; first < kRunPlaces; first += Row::kVectorPlaces) {
      const auto words = ptx::load_shared<Vector<u32, 4>>(swizzled ^ (first * Row::kBytes));
      PW_UNROLL
      for (int i = 0; i < Row::kVectorPlaces; ++i) visit(first + i, Row::bits_in(words, i));
    }
  }

  /// Bit i says whether score i is in the row and at least `threshold`.
  [[nodiscard]] PW_INLINE u32 at_least(float threshold) const {
    // Sums from 2^23 gather the bits in their low halves, which spares the slower integer pipe.
    float halves[2] = {0x1p23F, 0x1p23F};
    for_each([&](int i, u32 score) {
      const float passes = Row::number(score) >= threshold ? 1.0F : 0.0F;
      halves[i / 16] = ptx::fma(passes, static_cast<float>(1 << (i % 16)), halves[i / 16]);
    });
    return ptx::permute_bytes(ptx::bits_of(halves[0]), ptx::bits_of(halves[1]), 0x5410) & in_row;
  }

  /// The same for a threshold that is any order key.
  [[nodiscard]] PW_INLINE u32 reaching(u32 key) const {
    using Key = OrderKey<kType>;
    if (key <= kNanKey) return in_row;
    if (key > Key::kHighest) return 0;
    return at_least(Row::number(Key::bits(greater(key, Key::kLowest))));
  }
};

/// Whole warps call each member. A pass is `start`, then `finish`.
template <Element kType, int kRingBytes>
class RowStream {
 public:
  using Row = ScoreRow<kType>;
  static constexpr int kChunkBytes = kChunkPlaces * Row::kBytes;
  static constexpr int kStages = kRingBytes / kChunkBytes;  ///< `start` commits a group for each.

  /// `rings` is a multiple of 1024, and has kRingBytes for each warp.
  PW_INLINE RowStream(const Row& row, ptx::SharedAddress rings, int threads)
      : row_(row),
        warp_(warp_index()),
        ring_(rings + (warp_ * kRingBytes)),
        stride_(threads * kRunPlaces) {}

  PW_INLINE void start() const {
    PW_NO_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      copy_chunk(first_place() + (stage * stride_), ring_ + (stage * kChunkBytes));
    }
  }

  /// Calls `visit(run)` in all lanes together, for each chunk of this warp. With `in_step`, all
  /// warps make as many calls, past the row's end if need be, so `visit` may have block-wide
  /// barriers.
  template <class Visit>
  PW_INLINE void finish(Visit visit, bool in_step = false) const {
    const int end = row_.end + (in_step ? first_place() : 0);
    const int lane = lane_index();
    int stage = 0;
    PW_NO_UNROLL
    for (int chunk = first_place(); chunk < end; chunk += stride_) {
      const ptx::SharedAddress buffer = ring_ + (stage * kChunkBytes);
      const int place = chunk + (lane * kRunPlaces);
      const u32 in_row = row_.has(chunk, kChunkPlaces) ? ~0U : row_.places_from(place);
      ptx::wait_copies<kStages - 1>();
      ptx::sync_warp();
      visit(ScoreRun<kType>{buffer + Row::swizzle(lane * kRunPlaces * Row::kBytes), place, in_row});
      ptx::sync_warp();
      copy_chunk(chunk + (kStages * stride_), buffer);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
  }

  /// A whole pass, as a set of keys for KeySearch.
  template <class Visit>
  PW_INLINE void for_each_key(u32 low, u32 high, Visit visit) const {
    using Key = OrderKey<kType>;
    start();
    finish([&](const ScoreRun<kType>& run) {
      const u32 wanted = run.reaching(low) & ~run.reaching(high + 1);
      if (ptx::any_lane(ptx::count_bits(wanted) > kRunPlaces / 2)) {
        run.for_each(
            [&](int i, u32 bits) { visit((wanted >> i & 1) != 0 ? Key::of(bits) : kNoKey); });
      } else {
        for_each_bit(wanted, [&](int i) { visit(Key::of(run.bits(i))); });
      }
    });
  }

 private:
  [[nodiscard]] PW_INLINE int first_place() const { return warp_ * kChunkPlaces; }

  PW_INLINE void copy_chunk(int chunk, ptx::SharedAddress buffer) const {
    row_.template copy_span<kChunkBytes>(chunk, buffer);
    ptx::commit_copies();
  }

  Row row_;
  int warp_;
  ptx::SharedAddress ring_;
  int stride_;  ///< In places, between the chunks of a warp.
};

}  // namespace pagewarp
