// Rejection sampling for top-p and min-p, which seldom needs to find where the filters cut.
#pragma once

#include "sampling/kernels/chunks.cuh"
#include "sampling/kernels/crew.cuh"
#include "sampling/kernels/measure.cuh"

namespace pagewarp::sampling {

/// In a set of tries, bit i stands for try i.
struct Verdict {
  bool goes_on;  ///< Whether this block is one of those that end the draw.
  u32 passed;    ///< Right up to its lowest bit.

  [[nodiscard]] PW_INLINE u32 first_bit() const { return passed & (0U - passed); }
  [[nodiscard]] PW_INLINE int first() const { return 31 - ptx::leading_zeros(first_bit()); }
};

/// Tokens picked from the whole row. Every thread calls each member.
class Tries {
 public:
  /// Lane i holds the fraction of try i.
  PW_INLINE Tries(Chunks& chunks, u64 fraction)
      : chunks_(chunks), tokens_(chunks.pick<kTries>(fraction)) {
    PW_UNROLL
    for (int i = 0; i < kTries; ++i) scores_[i] = tokens_[i].score;
  }

  [[nodiscard]] PW_INLINE Token operator[](int i) const { return tokens_[i]; }

  PW_INLINE Verdict judge(const RowFilters& filters, const Crew& crew, Cluster& cluster) {
    const float min_p_cut = chunks_.weights().score_of(filters.min_p);
    const u32 alive = tries_where([&](int i) { return scores_[i] >= min_p_cut; });
    if (filters.top_p >= 1) return {crew.leads(), alive};

    const Measure measure = Measure::share(filters.top_p, chunks_.total());
    u32 bounds[2 * kTries] = {};
    bound_above(measure, bounds);
    const Verdict sure{crew.leads(),
                       alive & tries_where([&](int i) { return bounds[i] < measure.limit; })};
    const u32 unsure = alive & (sure.first_bit() - 1) &
                       tries_where([&](int i) { return bounds[kTries + i] < measure.limit; });
    if (unsure == 0) return sure;

    u32 above[kTries] = {};
    measure_above(unsure, measure, crew, above);
    const bool goes_on = crew.sum(chunks_.team(), cluster, above);
    const u32 passed = unsure & tries_where([&](int i) { return above[i] < measure.limit; });
    return {goes_on, sure.passed | passed};
  }

 private:
  template <class Test>
  static PW_INLINE u32 tries_where(Test test) {
    u32 set = 0;
    PW_UNROLL
    for (int i = 0; i < kTries; ++i) set |= test(i) ? 1U << i : 0;
    return set;
  }

  /// The most that lies above each try, then the least: a chunk whose top is above a score has at
  /// most its mass there, and at least that top.
  PW_INLINE void bound_above(Measure measure, u32 (&bounds)[2 * kTries]) {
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
  }

  /// This thread's part of what lies above each try of `unsure`. Floats are added only within a
  /// batch, so the crew's size changes no sum.
  PW_INLINE void measure_above(u32 unsure, Measure measure, const Crew& crew,
                               u32 (&above)[kTries]) {
    float least = kLargestFloat;
    PW_UNROLL
    for (int i = 0; i < kTries; ++i) {
      if ((unsure >> i & 1) != 0) least = lesser(least, scores_[i]);
    }
    chunks_.select(least);
    float batch[kTries] = {};
    const auto add = [&](int /*column*/, const Four& scores) {
      for (const float score : scores.at) {
        const float weight = chunks_.weights().of(score);
        PW_UNROLL
        for (int i = 0; i < kTries; ++i) {
          if (score > scores_[i]) batch[i] += weight;
        }
      }
    };
    chunks_.share_pass(crew.member(), crew.size(), add, [&] {
      PW_UNROLL
      for (int i = 0; i < kTries; ++i) {
        above[i] += measure.of(batch[i]);
        batch[i] = 0;
      }
    });
  }

  Chunks& chunks_;
  SharedArray<Token> tokens_;
  float scores_[kTries];
};

}  // namespace pagewarp::sampling
