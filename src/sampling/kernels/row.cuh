// A row of scores in global memory, and the weights that its scores stand for.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/score_row.cuh"
#include "sampling/kernels/problem.h"

namespace pagewarp::sampling {

constexpr bool kLogits = kConfig.source == Source::kLogits;
constexpr bool kResidual = kConfig.source == Source::kResidual;
constexpr int kScoreBytes = element_bytes(kConfig.type);

/// The least score of a token that can be drawn.
constexpr float kLeastScore = kLogits ? -kLargestFloat : 0x1p-149F;

using Four = Vector<float, 4>;
using Scores = ScoreRow<kConfig.type>;

struct GlobalMemory {
  template <class T>
  PW_INLINE T load(const T* address) const {
    return ptx::load_global(address);
  }
  template <class T>
  PW_INLINE void store(T* address, T value) const {
    ptx::store_global(address, value);
  }
};
constexpr GlobalMemory kGlobal{};

PW_INLINE float minus_infinity() { return ptx::float_from_bits(0xFF800000); }
PW_INLINE float not_a_number() { return ptx::float_from_bits(0x7FFFFFFF); }

PW_INLINE float score_at(const u8* row, int column) {
  return Scores::number(Scores{row, 0, 0}.load(column));
}

PW_INLINE bool holds_vectors(const u8* row, int columns, int element_bytes) {
  return (reinterpret_cast<u64>(row) & ((4 * element_bytes) - 1)) == 0 && columns % 4 == 0;
}

/// Columns count from the row's start at any alignment, so results do not depend on its address.
class Row {
 public:
  PW_INLINE Row(const Problem& problem, int row) : columns_(problem.vocabulary) {
    if constexpr (kResidual) {
      const Refusal refusal = ptx::load_global(problem.refusals + row);
      scores_ = problem.scores.at<u8>(row, refusal.position);
      if (refusal.has_draft != 0) draft_ = problem.draft_probs.at<u8>(row, refusal.position);
    } else {
      scores_ = problem.scores.at<u8>(row);
    }
  }

  [[nodiscard]] PW_INLINE int columns() const { return columns_; }

  /// Four scores from each of `columns`, multiples of 4. Those past the row's end have no weight,
  /// unless kPads is false: a four that is all past it then holds anything.
  template <bool kPads = true, int kCount>
  PW_INLINE void load(const int (&columns)[kCount], Four (&scores)[kCount]) const {
    load_from<kPads>(scores_, columns, scores);
    if constexpr (!kLogits) {
      Four drafts[kCount] = {};
      if (kResidual && draft_ != nullptr) load_from<kPads>(draft_, columns, drafts);
      PW_UNROLL
      for (int i = 0; i < 4 * kCount; ++i) {
        float& score = scores[i / 4].at[i % 4];
        score = kResidual ? residual_of(score, drafts[i / 4].at[i % 4]) : greater(score, 0.0F);
      }
    }
  }

  [[nodiscard]] PW_INLINE Four load(int column) const {
    Four scores[1];
    load({column}, scores);
    return scores[0];
  }

  /// Of a row that is not a residual.
  [[nodiscard]] PW_INLINE float load_one(int column) const {
    const float score = score_at(scores_, column);
    return kLogits ? score : greater(score, 0.0F);
  }

 private:
  /// Every vector is loaded, from a column inside the row, so that none waits behind a branch.
  template <bool kPads, int kCount>
  PW_INLINE void load_from(const u8* data, const int (&columns)[kCount],
                           Four (&scores)[kCount]) const {
    const Scores row{ptx::settled(data), 0, columns_};
    const float absent = kLogits ? minus_infinity() : 0;
    if (holds_vectors(data, columns_, kScoreBytes)) {
      PW_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const u8* address = row.address(lesser(columns[i], columns_ - 4));
        const auto bits = ptx::load_global(reinterpret_cast<const Scores::Four*>(address));
        PW_UNROLL
        for (int j = 0; j < 4; ++j) {
          scores[i].at[j] =
              !kPads || columns[i] < columns_ ? Scores::number(Scores::bits_in(bits, j)) : absent;
        }
      }
      return;
    }
    PW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Scores from{ptx::settled(row.address(columns[i])), 0, columns_ - columns[i]};
      PW_UNROLL
      for (int j = 0; j < 4; ++j)
        scores[i].at[j] = j < from.end ? Scores::number(from.load(j)) : absent;
    }
  }

  const u8* scores_;
  const u8* draft_ = nullptr;
  int columns_;
};

/// A token's weight is its probability over that of a token whose score is `top`.
class Weights {
 public:
  Weights() = default;
  PW_INLINE Weights(float top, float scale)
      : top_(top), factor_(kLogits ? scale : 1.0F / greater(top, kLeastNormalFloat)) {}

  [[nodiscard]] PW_INLINE float of(float score) const {
    return kLogits ? ptx::exp2((score - top_) * factor_) : score * factor_;
  }

  [[nodiscard]] PW_INLINE float of(ChunkSummary chunk) const {
    return chunk.mass * (kLogits ? of(chunk.top) : factor_);
  }

  [[nodiscard]] PW_INLINE float log2_of(float score) const {
    return kLogits ? (score - top_) * factor_ : ptx::log2(of(score));
  }

  /// The least score that has a weight from 0 to 1.
  [[nodiscard]] PW_INLINE float score_of(float weight) const {
    if (weight <= 0) return kLeastScore;
    if (weight >= 1) return top_;
    const float score = kLogits ? top_ + (ptx::log2(weight) / factor_) : top_ * weight;
    return clamp(score, kLeastScore, top_);
  }

 private:
  float top_;
  float factor_;
};

/// Sums of weights are integers in units of 2^-40, and so are exact.
constexpr float kMassOfOne = 0x1p40F;

PW_INLINE u64 mass_of(float weight) { return static_cast<u64>(weight * kMassOfOne); }
PW_INLINE float weight_of(u64 mass) { return static_cast<float>(mass) * (1 / kMassOfOne); }

}  // namespace pagewarp::sampling
