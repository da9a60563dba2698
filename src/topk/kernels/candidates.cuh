// Shrinks a long row to a list that fits in a block's registers: the scores that reach a threshold.
#pragma once

#include "device/block_scan.cuh"
#include "device/block_sums.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/row_stream.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "topk/kernels/problem.h"
#include "topk/kernels/types.cuh"

namespace pagewarp::topk {

/// Warps append the candidates of each chunk wherever the list has got to, so that none waits for
/// another. The chunks are then moved into column order, into the memory of the rings.
class Candidates {
 public:
  PW_INLINE Candidates(ptx::SharedAddress shared, SharedLayout layout)
      : shared_(shared), layout_(layout) {}

  /// A block-wide barrier must come between this and `collect`.
  PW_INLINE void clear() const {
    ptx::store_shared(own_chunks(), Vector<int, 4>{});
    if (ptx::thread_index() == 0) {
      ptx::store_shared(count_address(), 0);
      ptx::store_shared(reach_address(), 0);
    }
  }

  static PW_INLINE bool can_list(int places, SharedLayout layout) {
    return places <= 4 * layout.threads * kChunkPlaces;
  }

  /// Ends a pass that has been started, and lists the scores in the mask `wanted(run)`. Returns how
  /// many there are. If that is over the capacity, the list is of no use.
  template <class Wanted>
  [[nodiscard]] PW_INLINE int collect(const Stream& stream, Wanted wanted) const {
    stream.finish([&](const Run& run) { append(run, wanted(run)); });
    ptx::sync_block();
    return ptx::load_shared<int>(count_address());
  }

  /// What was collected, as a set of keys for KeySearch.
  template <class Visit>
  PW_INLINE void for_each_key(u32 /*low*/, u32 /*high*/, Visit visit) const {
    const int count = ptx::load_shared<int>(count_address());
    for (int i = ptx::thread_index(); i < count; i += layout_.threads) {
      visit(Key::of(entries()[i].bits));
    }
  }

  /// Fills `keys` and `places`, and returns a close upper bound of the keys.
  PW_INLINE u32 put_in_order(int count, u32 threshold, BlockSums& sums) const {
    find_moves(sums);
    u32 highest = threshold;
    PW_NO_UNROLL
    for (int first = ptx::thread_index(); first < count; first += kBatch * layout_.threads) {
      highest = greater(highest, move_batch(first, count));
    }
    // The reductions are signed, so they take half the distance from the threshold.
    const int warp_highest = ptx::max_of_lanes(static_cast<int>((highest - threshold) >> 1));
    if (lane_index() == 0) ptx::atomic_max_shared(reach_address(), warp_highest);
    ptx::sync_block();
    return threshold + (2 * ptx::load_shared<u32>(reach_address())) + 1;
  }

  [[nodiscard]] PW_INLINE SharedArray<u32> keys() const { return {shared_ + layout_.rings()}; }
  [[nodiscard]] PW_INLINE SharedArray<int> places() const {
    return {keys().address(layout_.capacity())};
  }

 private:
  static constexpr int kBatch = 4;

  struct alignas(8) Entry {
    u32 bits;
    int place;
  };

  [[nodiscard]] PW_INLINE ptx::SharedAddress count_address() const {
    return shared_ + SharedLayout::kCounters;
  }
  [[nodiscard]] PW_INLINE ptx::SharedAddress reach_address() const {
    return count_address() + (4 * 32);
  }
  [[nodiscard]] PW_INLINE SharedArray<Entry> entries() const {
    return {shared_ + layout_.candidates()};
  }

  static PW_INLINE int chunk_of(u32 place) { return static_cast<int>(place / kChunkPlaces); }

  /// For each chunk, its first entry times 2^16 plus its count; later, how far its entries move.
  [[nodiscard]] PW_INLINE SharedArray<int> chunks() const { return {shared_ + layout_.chunks()}; }
  [[nodiscard]] PW_INLINE ptx::SharedAddress own_chunks() const {
    return chunks().address(4 * ptx::thread_index());
  }

  /// Some of a lane's candidates, whose loads are in flight together.
  struct Batch {
    Entry at[kBatch];

    /// Takes the lowest bits out of `passed`. If it has too few, the last entries hold anything.
    static PW_INLINE Batch take(const Run& run, u32& passed) {
      Batch batch;
      PW_UNROLL
      for (Entry& entry : batch.at) {
        const int i = (31 - ptx::leading_zeros(passed & -passed)) & 31;
        entry = {run.bits(i), run.place + i};
        passed &= passed - 1;
      }
      return batch;
    }
  };

  /// A pass is bound by the latency of this, so it avoids branches until the stores.
  PW_INLINE void append(const Run& run, u32 passed) const {
    const int own = ptx::count_bits(passed);
    const int count = ptx::sum_of_lanes(own);
    // Only the counter of lane 0 is used.
    const int counted = ptx::atomic_add_shared(count_address() + (4 * lane_index()), count);
    Batch batch = Batch::take(run, passed);
    const int through = sum_through_lane(own);
    const int first = ptx::shuffle(counted, 0);
    if (first + count > layout_.capacity()) return;
    if (lane_index() == 0) chunks().set(chunk_of(run.place), (first << 16) + count);
    const int end = first + through;
    PW_NO_UNROLL
    for (int next = end - own;; next += kBatch) {
      PW_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (next + i < end) entries().set(next + i, batch.at[i]);
      }
      if (passed == 0) return;
      batch = Batch::take(run, passed);
    }
  }

  PW_INLINE void find_moves(BlockSums& sums) const {
    auto own = ptx::load_shared<Vector<int, 4>>(own_chunks());
    int next = sums.scan((own.at[0] & 0xFFFF) + (own.at[1] & 0xFFFF) + (own.at[2] & 0xFFFF) +
                         (own.at[3] & 0xFFFF))
                   .before;
    PW_UNROLL
    for (int& chunk : own.at) {
      const int count = chunk & 0xFFFF;
      chunk = next - (chunk >> 16);
      next += count;
    }
    ptx::store_shared(own_chunks(), own);
    ptx::sync_block();
  }

  /// Returns the highest key that it moved.
  [[nodiscard]] PW_INLINE u32 move_batch(int first, int count) const {
    Entry batch[kBatch];
    int targets[kBatch];
    PW_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int entry =
          first + (i * layout_.threads) < count ? first + (i * layout_.threads) : first;
      batch[i] = entries()[entry];
      targets[i] = entry + chunks()[chunk_of(batch[i].place)];
    }
    u32 highest = 0;
    PW_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const u32 key = Key::of(batch[i].bits);
      keys().set(targets[i], key);
      places().set(targets[i], batch[i].place);
      highest = greater(highest, key);
    }
    return highest;
  }

  ptx::SharedAddress shared_;
  SharedLayout layout_;
};

}  // namespace pagewarp::topk
