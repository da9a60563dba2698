// Finds the score at which a running total, from the largest score down, reaches a limit.
//
// Each round is a histogram over a narrower range of keys, and three settle all 32 bits. Amounts
// are integers, so the order of the atomics does not matter.
#pragma once

#include "sampling/kernels/chunks.cuh"

namespace pagewarp::sampling {

/// Top-k limits the number of likelier tokens, and top-p their share of a total, in units of 2^-31.
struct Measure {
  u32 limit;
  float parts_per_weight;  ///< 0 to count tokens.

  static PW_INLINE Measure count(int k) { return {static_cast<u32>(k), 0}; }
  static PW_INLINE Measure share(float p, float total) {
    return {greater(static_cast<u32>(p * 0x1p31F), 1U), 0x1p31F * ptx::reciprocal(total)};
  }

  [[nodiscard]] PW_INLINE bool counts() const { return parts_per_weight == 0; }
  [[nodiscard]] PW_INLINE u32 of(float weight) const {
    return static_cast<u32>(ptx::fma(weight, parts_per_weight, counts() ? 1.0F : 0.5F));
  }
};

/// Every thread calls each member.
class Search {
 public:
  PW_INLINE Search(Chunks& chunks, Measure measure, float least)
      : chunks_(chunks),
        measure_(measure),
        low_(key_of(least)),
        high_(key_of(chunks.top())),
        left_(measure.limit) {}

  /// A score that is not above the answer, from the tops of the chunks alone.
  static PW_INLINE float bound(Chunks& chunks, Measure measure) {
    Search search(chunks, measure, chunks.least_top());
    PW_NO_UNROLL
    do {
      search.begin_round();
      chunks.for_each_own([&](float top, float /*mass*/) { search.add(top); });
      if (!search.end_round()) return kLeastScore;
    } while (search.low_ < search.high_ && search.excess_ > (measure.limit / 16) + 4);
    return score_of_key(search.low_);
  }

  /// The least score that stays, given that it is at least `least`. The second round lists the
  /// scores in its range, so that the third need not read the row.
  static PW_INLINE float exact(Chunks& chunks, Measure measure, float least) {
    Search search(chunks, measure, least);
    PW_NO_UNROLL
    for (int round = 0; search.low_ < search.high_; ++round) {
      const int listed = round == 2 ? list_size()[0] : kListCapacity + 1;
      search.begin_round();
      if (listed > kListCapacity) {
        search.add_row(round == 1);
      } else {
        for (int i = ptx::thread_index(); i < listed; i += kRowThreads) search.add(list()[i]);
      }
      if (!search.end_round() || (measure.counts() && search.excess_ == 0)) break;
    }
    return score_of_key(search.low_);
  }

 private:
  using FourBins = Vector<u32, 4>;

  static constexpr int kListCapacity = 2 * kMaxCandidates;

  static PW_INLINE SharedArray<float> list() { return shared_at<float>(RowMemory::kList); }
  static PW_INLINE SharedArray<int> list_size() { return shared_at<int>(RowMemory::kListSize); }

  /// Bins count down from `high_`.
  static PW_INLINE SharedArray<u32> bins() { return shared_at<u32>(RowMemory::kBinsOrRanked); }
  static PW_INLINE ptx::SharedAddress own_bins() { return bins().address(4 * ptx::thread_index()); }

  PW_INLINE void begin_round() {
    shift_ = greater(ptx::leading_zeros(kBins - 1) - ptx::leading_zeros(high_ - low_), 0);
    ptx::store_shared(own_bins(), FourBins{});
    ptx::sync_block();
  }

  PW_INLINE void add(float score) const {
    const u32 depth = high_ - key_of(score);
    if (depth > high_ - low_) return;
    ptx::atomic_add_shared(bins().address(static_cast<int>(depth >> shift_)),
                           static_cast<int>(measure_.of(chunks_.weights().of(score))));
  }

  PW_INLINE void add_row(bool lists) {
    const float least = score_of_key(low_);
    const float most = score_of_key(high_);
    if (lists && ptx::thread_index() == 0) list_size().set(0, 0);
    chunks_.select(least);
    chunks_.pass([&](int /*column*/, const Four& scores) {
      for (const float score : scores.at) {
        if (score < least || score > most) continue;
        add(score);
        if (!lists) continue;
        const int place = ptx::atomic_add_shared(list_size().address(0), 1);
        if (place < kListCapacity) list().set(place, score);
      }
    });
  }

  /// Narrows the range to the bin in which the limit is reached. Returns false if there is none.
  PW_INLINE bool end_round() {
    ptx::sync_block();
    const auto found = shared_at<FourBins>(RowMemory::kFoundBin);
    const auto amounts = ptx::load_shared<FourBins>(own_bins());
    auto [before, total] =
        chunks_.team().scan(amounts.at[0] + amounts.at[1] + amounts.at[2] + amounts.at[3]);
    if (total < left_) return false;
    PW_UNROLL
    for (u32 i = 0; i < 4; ++i) {
      if (before < left_ && left_ - before <= amounts.at[i]) {
        found.set(0, {{(4 * ptx::thread_index()) + i, left_ - before, amounts.at[i], 0}});
      }
      before += amounts.at[i];
    }
    ptx::sync_block();
    const FourBins bin = found[0];
    high_ -= bin.at[0] << shift_;
    low_ = high_ - lesser(high_ - low_, (1U << shift_) - 1);
    left_ = bin.at[1];
    excess_ = bin.at[2] - left_;
    return true;
  }

  Chunks& chunks_;
  Measure measure_;
  u32 low_;
  u32 high_;
  u32 left_;        ///< Of the limit, after the keys above `high_`.
  u32 excess_ = 0;  ///< By how much the keys from `low_` pass the limit.
  int shift_ = 0;
};

}  // namespace pagewarp::sampling
