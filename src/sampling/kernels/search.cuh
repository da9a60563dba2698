// Finds the score at which a running total, from the largest score down, reaches a limit.
//
// Each round is a histogram over a narrower range of keys, and three settle all 32 bits. Amounts
// are integers, so neither the order of the atomics nor the size of the cluster matters.
#pragma once

#include "device/cluster_bins.cuh"
#include "sampling/kernels/chunks.cuh"
#include "sampling/kernels/measure.cuh"

namespace pagewarp::sampling {

/// Every thread calls each member.
class Search {
 public:
  /// Comes first, and a block-wide barrier after it. Searches leave them clear.
  static PW_INLINE void clear_bins() {
    ptx::store_shared(bins().address(4 * ptx::thread_index()), Vector<u32, 4>{});
  }

  /// A score from which some tokens of the row pass the limit by at most `slack`, or by ties; or
  /// kLeastScore if those from `least` up fall short. `for_each(visit)` gives this thread's.
  template <class ForEach>
  static PW_INLINE float bound(const Chunks& chunks, Measure measure, float least, u32 slack,
                               ForEach for_each) {
    Cluster block = Cluster::alone();
    Search search(chunks, block, measure, least);
    PW_NO_UNROLL
    do {
      for_each([&](float score) { search.add(score); });
      if (!search.narrow()) return kLeastScore;
    } while (search.is_open() && search.excess_ > slack);
    return search.least();
  }

  /// Raises `least` to a score that only the tokens that stay reach. Returns false if the tokens
  /// from `least` up fall short of the limit.
  template <class List>
  static PW_INLINE bool exact(const Chunks& chunks, List& list, Cluster& cluster, Measure measure,
                              float& least) {
    Search search(chunks, cluster, measure, least);
    bool found = false;
    PW_NO_UNROLL
    do {
      list.for_each(search.least(), [&](const auto& scores) { search.add(scores); });
      found = search.narrow();
    } while (found && search.is_open() && !search.keeps_whole_range());
    least = search.least();
    return found;
  }

 private:
  /// So many low bits are 0 in every key.
  static constexpr int kSpareBits =
      kConfig.type == Element::kF32 ? 0 : (kConfig.type == Element::kF16 ? 13 : 16);

  static PW_INLINE SharedArray<u32> bins() { return shared_at<u32>(RowMemory::kHistogram); }

  PW_INLINE Search(const Chunks& chunks, Cluster& cluster, Measure measure, float least)
      : weights_(chunks.weights()),
        cluster_(cluster),
        measure_(measure),
        high_(key_of(chunks.top())),
        span_(high_ - key_of(least)),
        left_(measure.limit) {}

  [[nodiscard]] PW_INLINE float least() const { return score_of_key(high_ - span_); }
  [[nodiscard]] PW_INLINE bool is_open() const { return span_ >> kSpareBits != 0; }

  /// Bins count down from `high_`, and each has 2 to this power keys.
  [[nodiscard]] PW_INLINE int shift() const {
    return greater(ptx::leading_zeros(kBins - 1) - ptx::leading_zeros(span_), kSpareBits);
  }

  [[nodiscard]] PW_INLINE u32 amount_of(float score) const {
    return measure_.of(weights_.of(score));
  }

  /// Whether the limit is not reached without the lightest token that the range could have.
  [[nodiscard]] PW_INLINE bool keeps_whole_range() const { return excess_ < amount_of(least()); }

  static PW_INLINE void add_to_bin(u32 bin, u32 amount) {
    ptx::atomic_add_shared(bins().address(static_cast<int>(bin)), static_cast<int>(amount));
  }

  PW_INLINE void add(float score) const {
    const u32 depth = high_ - key_of(score);
    if (depth <= span_) add_to_bin(depth >> shift(), amount_of(score));
  }

  PW_INLINE void add(const Four& scores) const {
    // After the first round, nearly all are above the range.
    bool any = false;
    for (const float score : scores.at) any |= score >= least() && score <= score_of_key(high_);
    if (!any) return;
    // Those out of range add 0, so that the four need no branches and overlap.
    for (const float score : scores.at) {
      const u32 depth = high_ - key_of(score);
      const u32 amount = amount_of(score);
      add_to_bin(depth <= span_ ? depth >> shift() : lane_index(), depth <= span_ ? amount : 0);
    }
  }

  /// To the bin in which the limit is reached. Returns false if there is none.
  PW_INLINE bool narrow() {
    ptx::sync_block();
    BlockSums sums = brief_sums();
    const FoundBin bin =
        cluster_.size() > 1
            ? find_bin(cluster_, bins(), left_)
            : find_own_bin(sums, bins(), left_, ptx::shared_base() + RowMemory::kFoundBin);
    if (bin.index < 0) return false;
    const u32 depth = static_cast<u32>(bin.index) << shift();
    high_ -= depth;
    span_ = lesser(span_ - depth, (1U << shift()) - 1);
    left_ = bin.left;
    excess_ = bin.amount - left_;
    return true;
  }

  const Weights& weights_;
  Cluster& cluster_;
  Measure measure_;
  u32 high_;
  u32 span_;        ///< From the lowest key of the range to `high_`.
  u32 left_;        ///< Of the limit, after the keys above `high_`.
  u32 excess_ = 0;  ///< By how much the keys from the range up pass the limit.
};

}  // namespace pagewarp::sampling
