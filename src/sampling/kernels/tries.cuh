// Rejection sampling for top-p and min-p, which seldom needs to find where the filters cut.
#pragma once

#include "sampling/kernels/search.cuh"

namespace pagewarp::sampling {

/// Tokens picked from the whole row. In a set of tries, bit i stands for try i.
class Tries {
 public:
  /// Lane i holds the fraction of try i. Every thread calls each member.
  PW_INLINE Tries(Chunks& chunks, u64 fraction)
      : chunks_(chunks), tokens_(chunks.pick<kTries>(fraction, 0)) {}

  [[nodiscard]] PW_INLINE Token operator[](int i) const { return tokens_[i]; }

  /// The first that passes both filters, or -1.
  PW_INLINE int first_to_pass(const RowFilters& filters) {
    const float min_p_cut = chunks_.weights().score_of(filters.min_p);
    u32 alive = 0;
    PW_UNROLL
    for (int i = 0; i < kTries; ++i) {
      scores_[i] = tokens_[i].score;
      if (scores_[i] >= min_p_cut) alive |= 1U << i;
    }
    if (filters.top_p < 1) alive = pass_top_p(alive, filters.top_p);
    return 31 - ptx::leading_zeros(lowest(alive));
  }

 private:
  static PW_INLINE u32 lowest(u32 set) { return set & (0U - set); }

  static PW_INLINE u32 below(u32 limit, const u32* amounts) {
    u32 set = 0;
    PW_UNROLL
    for (int i = 0; i < kTries; ++i) set |= amounts[i] < limit ? 1U << i : 0;
    return set;
  }

  /// The chunks whose top is above a score hold at most their mass above it, and at least that top.
  /// Only the lowest bit of the result is sure to be right.
  PW_INLINE u32 pass_top_p(u32 alive, float p) {
    const Measure measure = Measure::share(p, chunks_.total());
    u32 bounds[2 * kTries] = {};
    chunks_.for_each_own([&](float top, float mass) {
      const u32 most = measure.of(mass);
      const u32 least = measure.of(chunks_.weights().of(top));
      PW_UNROLL
      for (int i = 0; i < kTries; ++i) {
        bounds[i] += top > scores_[i] ? most : 0;
        bounds[kTries + i] += top > scores_[i] ? least : 0;
      }
    });
    chunks_.team().sum(bounds);
    const u32 sure = lowest(alive & below(measure.limit, bounds));
    const u32 unsure = alive & below(measure.limit, bounds + kTries) & (sure - 1);
    return unsure == 0 ? sure : sure | (unsure & settle(unsure, measure));
  }

  /// One pass totals the weight above each try. The result is right for those in `unsure`.
  PW_INLINE u32 settle(u32 unsure, Measure measure) {
    float least = kLargestFloat;
    PW_UNROLL
    for (int i = 0; i < kTries; ++i) {
      if ((unsure >> i & 1) != 0) least = lesser(least, scores_[i]);
    }
    chunks_.select(least);
    float above[kTries] = {};
    chunks_.pass<kSettleLoads>([&](int /*column*/, const Four& scores) {
      for (const float score : scores.at) {
        const float weight = chunks_.weights().of(score);
        PW_UNROLL
        for (int i = 0; i < kTries; ++i) {
          if (score > scores_[i]) above[i] += weight;
        }
      }
    });
    u32 amounts[kTries];
    PW_UNROLL
    for (int i = 0; i < kTries; ++i) amounts[i] = measure.of(above[i]);
    chunks_.team().sum(amounts);
    return below(measure.limit, amounts);
  }

  static constexpr int kSettleLoads = 6;

  Chunks& chunks_;
  SharedArray<Token> tokens_;
  float scores_[kTries] = {};
};

}  // namespace pagewarp::sampling
