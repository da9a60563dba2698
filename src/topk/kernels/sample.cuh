// Guesses, from a sample of a long row, a threshold that a few more than k of its scores reach.
#pragma once

#include "device/held_keys.cuh"
#include "device/key_search.cuh"
#include "device/order_key.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "topk/kernels/problem.h"
#include "topk/kernels/types.cuh"

namespace pagewarp::topk {

static_assert(kLeastSample == 4 * 2 * kMaxThreads);

struct Threshold {
  u32 key;          ///< Of a number.
  u32 crowded_key;  ///< One that fills much of the row and is just too low to pass, or kNoKey.
  int sampled;      ///< How many scores of the sample pass.
};

/// Keys from `low` to `high`.
struct Band {
  u32 low;
  u32 high;
};

/// Scores from one sector of 32 bytes in each of many equal stretches of a row.
class Sample {
 public:
  /// Up to `capacity` scores may reach the threshold.
  PW_INLINE Sample(const Row& row, int k, int capacity, ptx::SharedAddress shared,
                   SharedLayout layout)
      : buffer_(shared + layout.candidates()),
        layout_(layout),
        capacity_(capacity),
        fours_(layout.threads < kMaxThreads || row.length() > kLongRow ? 4 : 2) {
    const float share = ratio(size(), row.length());
    const float expected = static_cast<float>(k) * share;
    const float deviation =
        ptx::exp2(0.5F * ptx::log2(expected * ratio(row.length() - k, row.length())));
    high_rank_ = static_cast<int>(expected - (kDeviations * deviation)) - kSpareRanks;
    rank_ = static_cast<int>(expected + (kDeviations * deviation)) + kSpareRanks;
    room_ = static_cast<int>(static_cast<float>(capacity) * share);
  }

  /// Aims midway between k and a full list, now that `count` scores are known to pass `threshold`.
  PW_INLINE void correct(const Threshold& threshold, int count, int k) {
    const float share = ratio(threshold.sampled, greater(count, 1));
    rank_ = static_cast<int>(0.5F * static_cast<float>(k + capacity_) * share);
    room_ = static_cast<int>(static_cast<float>(capacity_) * share);
  }

  /// Whether the scores that reach the threshold are likely to fit in the list.
  [[nodiscard]] PW_INLINE bool is_promising() const {
    return rank_ > 0 && rank_ + slack() <= lesser(room_, size());
  }

  /// The same for those in the band.
  [[nodiscard]] PW_INLINE bool has_promising_band() const {
    return high_rank_ > 0 && rank_ - high_rank_ + (2 * band_slack()) <= room_;
  }

  /// Starts the copies, two threads to a sector. Each sector has a scattered place in its stretch,
  /// lest a period in the row mislead.
  PW_INLINE void start(const Row& row) const {
    constexpr int kSectorPlaces = 32 / Row::kBytes;
    const int first = ceil_div(row.first, kSectorPlaces);
    const u32 sectors = (row.end / kSectorPlaces) - first;
    const int stretch_bits = 31 - ptx::leading_zeros(fours_ * layout_.threads / 2);
    const int half = (ptx::thread_index() & 1) * kSectorPlaces / 2;
    PW_UNROLL
    for (int i = 0; i < HeldKeys::kMaxFours; ++i) {
      if (i >= fours_) break;
      const u32 stretch = ((i * layout_.threads) + ptx::thread_index()) >> 1;
      const u32 fraction =
          (stretch << (32 - stretch_bits)) | (stretch * 0x9E3779B9U >> stretch_bits);
      const int sector = first + static_cast<int>(u64{fraction} * sectors >> 32);
      ptx::copy_async(address_of(i), row.address((sector * kSectorPlaces) + half), true);
    }
    ptx::commit_copies();
  }

  /// One that k scores of the row likely reach, unless it has a crowded key. A pass of the stream
  /// must have been started since `start`.
  PW_INLINE Threshold threshold(KeySearch& search) const {
    const KeyCut cut = cut_at(search, keys(), rank_, slack());
    const int above = rank_ - cut.take;
    if (above + cut.count <= room_ || cut.high == Key::kHighest) {
      return {greater(cut.low, Key::kLowest), kNoKey, above + cut.count};
    }
    return {greater(cut.high + 1, Key::kLowest), cut.high, above};
  }

  /// One that likely has the k-th score of the row. It needs a pass to have been started too.
  PW_INLINE Band band(KeySearch& search) const {
    const HeldKeys held = keys();
    const u32 high = cut_at(search, held, high_rank_, band_slack()).high;
    return {rank_ < size() ? cut_at(search, held, rank_, band_slack()).low : kNanKey, high};
  }

 private:
  static constexpr int kLongRow = 1 << 18;  ///< Longer ones get twice kLeastSample.

  static PW_INLINE float ratio(int a, int b) {
    return static_cast<float>(a) * ptx::reciprocal(static_cast<float>(b));
  }

  static PW_INLINE KeyCut cut_at(KeySearch& search, const HeldKeys& held, int rank, int slack) {
    Cluster block = Cluster::alone();  // Every block of a cluster takes the same sample.
    return search.find(block, held, kNanKey, Key::kHighest, rank, slack);
  }

  [[nodiscard]] PW_INLINE HeldKeys keys() const {
    HeldKeys held{{}, fours_};
    ptx::wait_copies<Stream::kStages>();
    held.set_from<kConfig.type>([&](int four) { return address_of(four); });
    return held;
  }

  [[nodiscard]] PW_INLINE int band_slack() const { return (rank_ - high_rank_) / 8; }
  [[nodiscard]] PW_INLINE int size() const { return 4 * fours_ * layout_.threads; }
  [[nodiscard]] PW_INLINE int slack() const { return rank_ / 8; }
  [[nodiscard]] PW_INLINE ptx::SharedAddress address_of(int four) const {
    return buffer_ + (16 * ((four * layout_.threads) + ptx::thread_index()));
  }

  ptx::SharedAddress buffer_;
  SharedLayout layout_;
  int capacity_;
  int fours_;
  int rank_;       ///< In the sample, of the threshold.
  int high_rank_;  ///< Likewise of the top of the band.
  int room_;       ///< The rank in the sample at which the list would be full.
};

}  // namespace pagewarp::topk
