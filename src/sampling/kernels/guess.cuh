// Guesses, from a sample of a row, a score a little below the cut, where the tops of the chunks
// say little. A guess decides only how long the search takes, never what stays.
#pragma once

#include "sampling/kernels/chunks.cuh"
#include "sampling/kernels/search.cuh"

namespace pagewarp::sampling {

/// Four scores from each of kRowThreads equal stretches of the row. Every thread calls each member.
class Sample {
 public:
  explicit PW_INLINE Sample(const Chunks& chunks)
      : chunks_(chunks), scores_(chunks.row().load(own_column(chunks.columns()))) {}

  /// One that k tokens very likely reach.
  [[nodiscard]] PW_INLINE float below_top_k(int k) const {
    constexpr float kDeviations = 4;
    const float expected = static_cast<float>(k) * share();
    const float deviation = ptx::exp2(0.5F * ptx::log2(expected));
    const int rank = static_cast<int>(expected + (kDeviations * deviation)) + 3;
    return Search::bound(chunks_, Measure::count(rank), kLeastScore, /*slack=*/rank,
                         [&](auto visit) {
                           PW_UNROLL
                           for (int i = 0; i < 4; ++i) visit(scores_.at[i]);
                         });
  }

  /// One below which the tokens very likely weigh less than `dropped`. It is the highest of a few
  /// steps that the sample allows, and none is so high that a few tokens would decide.
  [[nodiscard]] PW_INLINE float below_top_p(float dropped) const {
    constexpr float kMargin = 0.7F;
    constexpr float kLeastTokens = 48;
    constexpr int kSteps = 6;
    constexpr float kHeights[kSteps] = {0.08F, 0.13F, 0.22F, 0.36F, 0.6F, 1};
    constexpr u32 kLimit = 1U << 20;
    const float allowed = kMargin * dropped * share();
    const float parts_per_weight = kLimit * ptx::reciprocal(allowed);
    u32 below[kSteps] = {};
    PW_UNROLL
    for (int own = 0; own < 4; ++own) {
      const float parts = chunks_.weights().of(scores_.at[own]) * parts_per_weight;
      const u32 amount = static_cast<u32>(lesser<float>(kLimit, parts));
      PW_UNROLL
      for (int i = 0; i < kSteps; ++i)
        below[i] += parts < kHeights[i] * (kLimit / kLeastTokens) ? amount : 0;
    }
    chunks_.team().sum(below);
    float height = 0;
    PW_UNROLL
    for (int i = 0; i < kSteps; ++i) height = below[i] < kLimit ? kHeights[i] : height;
    return chunks_.weights().score_of(height * allowed * (1 / kLeastTokens));
  }

 private:
  /// At a scattered place in the stretch, lest a period in the row mislead.
  static PW_INLINE int own_column(int columns) {
    static_assert(kRowThreads == 1 << 9);
    const u32 thread = ptx::thread_index();
    const u32 fraction = (thread << 23) | (thread * 0x9E3779B9U >> 9);
    return 4 * static_cast<int>(u64{fraction} * static_cast<u32>(columns / 4) >> 32);
  }

  [[nodiscard]] PW_INLINE float share() const {
    return 4 * kRowThreads * ptx::reciprocal(static_cast<float>(chunks_.columns()));
  }

  const Chunks& chunks_;
  Four scores_;
};

}  // namespace pagewarp::sampling
