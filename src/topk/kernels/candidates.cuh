// Shrinks a long row to a list that fits in a block's registers: the scores that reach a threshold
// which was guessed from a sample.
#pragma once

#include "device/block_scan.cuh"
#include "device/block_sums.cuh"
#include "device/held_keys.cuh"
#include "device/key_search.cuh"
#include "device/order_key.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/row_stream.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "topk/kernels/output.cuh"
#include "topk/kernels/problem.h"

namespace pagewarp::topk {

static_assert(kLeastSample == 4 * 2 * kMaxThreads);

using Stream = RowStream<kConfig.type, kConfig.ring_bytes>;

struct Threshold {
  u32 key;          ///< Of a number.
  u32 crowded_key;  ///< One that fills much of the row and is just too low to pass, or kNoKey.
};

/// Four adjacent scores from each of many equal stretches of a row.
class Sample {
 public:
  PW_INLINE Sample(const Row& row, int k, ptx::SharedAddress shared, SharedLayout layout)
      : buffer_(shared + layout.candidates()),
        threads_(layout.threads),
        fours_(layout.threads < kMaxThreads || row.length() > kLongRow ? 4 : 2) {
    const float share = static_cast<float>(4 * fours_ * layout.threads) *
                        ptx::reciprocal(static_cast<float>(row.length()));
    const float expected = static_cast<float>(k) * share;
    const float deviation = ptx::exp2(0.5F * ptx::log2(expected));
    rank_ = static_cast<int>(expected + (kDeviations * deviation)) + kSpareRanks;
    room_ = static_cast<int>(static_cast<float>(layout.capacity()) * share);
  }

  /// Whether the scores that reach the threshold are likely to fit in the list.
  [[nodiscard]] PW_INLINE bool is_promising() const { return rank_ + slack() <= room_; }

  /// Starts the copies. Each has a scattered place in its stretch, lest a period in the row
  /// mislead.
  PW_INLINE void start(const Row& row) const {
    constexpr int kVectorPlaces = 16 / Row::kBytes;
    const int first = ceil_div(row.first, kVectorPlaces);
    const u32 vectors = (row.end / kVectorPlaces) - first;
    const int fraction_bits = ptx::leading_zeros(fours_ * threads_) + 1;
    PW_UNROLL
    for (int i = 0; i < HeldKeys::kMaxFours; ++i) {
      if (i >= fours_) break;
      const u32 stretch = (i * threads_) + ptx::thread_index();
      const u32 fraction =
          (stretch << fraction_bits) | (stretch * 0x9E3779B9U >> (32 - fraction_bits));
      const auto vector = static_cast<int>(u64{fraction} * vectors >> 32);
      ptx::copy_async(address_of(i), row.address((first + vector) * kVectorPlaces), true);
    }
    ptx::commit_copies();
  }

  /// One that k scores of the row very likely reach, unless it has a crowded key. A pass of the
  /// stream must have been started since `start`.
  PW_INLINE Threshold threshold(KeySearch& search) const {
    HeldKeys held{{}, fours_};
    ptx::wait_copies<Stream::kStages>();
    held.set_from<kConfig.type>([&](int four) { return address_of(four); });
    const KeyCut cut = search.find(held, kNanKey, Key::kHighest, rank_, slack());
    if (rank_ - cut.take + cut.count <= room_) return {greater(cut.low, Key::kLowest), kNoKey};
    if (cut.high == Key::kHighest) return {Key::kHighest, kNoKey};
    return {greater(cut.high + 1, Key::kLowest), cut.high};
  }

 private:
  static constexpr int kLongRow = 1 << 18;  ///< Longer ones get twice kLeastSample.

  [[nodiscard]] PW_INLINE int slack() const { return rank_ / 8; }

  [[nodiscard]] PW_INLINE ptx::SharedAddress address_of(int four) const {
    return buffer_ + (16 * ((four * threads_) + ptx::thread_index()));
  }

  ptx::SharedAddress buffer_;
  int threads_;
  int fours_;
  int rank_;  ///< In the sample, of the threshold.
  int room_;  ///< The rank in the sample at which the list would be full.
};

/// Warps append the candidates of each chunk wherever the list has got to, so that none waits for
/// another. The chunks are then moved into column order, into the memory of the rings.
class Candidates {
 public:
  /// A block-wide barrier must follow.
  PW_INLINE Candidates(ptx::SharedAddress shared, SharedLayout layout)
      : shared_(shared), layout_(layout) {
    ptx::store_shared(own_chunks(), Vector<int, 4>{});
    if (ptx::thread_index() == 0) {
      ptx::store_shared(count_address(), 0);
      ptx::store_shared(reach_address(), 0);
    }
  }

  static PW_INLINE bool can_list(const Row& row, SharedLayout layout) {
    return row.end <= 4 * layout.threads * kChunkPlaces;
  }

  /// Ends a pass that has been started. Returns how many scores reach `threshold`. If that is over
  /// the capacity, the list is of no use.
  [[nodiscard]] PW_INLINE int collect(const Stream& stream, u32 threshold) const {
    const float least = Row::number(Key::bits(threshold));
    stream.finish([&](const Run& run) { append(run, run.at_least(least)); });
    ptx::sync_block();
    return ptx::load_shared<int>(count_address());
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
