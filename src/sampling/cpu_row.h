// The distribution of one row, on the CPU.
#pragma once

#include <vector>

#include "sampling/kernels/problem.h"

namespace pagewarp::sampling {

class Distribution {
 public:
  /// Probabilities must not be negative.
  Distribution(std::vector<float> scores, bool logits, const RowFilters& filters);

  [[nodiscard]] bool valid() const { return valid_; }
  [[nodiscard]] int draw(const RandomStream& stream) const;
  [[nodiscard]] int draw_unfiltered(u64 fraction) const;

  [[nodiscard]] float log_prob(int column) const;     ///< Before the filters.
  [[nodiscard]] float probability(int column) const;  ///< After them.
  [[nodiscard]] float masked_score(int column) const;

 private:
  [[nodiscard]] bool stays(int column) const;
  [[nodiscard]] float top_k_cut() const;
  [[nodiscard]] float top_p_cut(float least) const;
  [[nodiscard]] double weight_from(float least) const;
  [[nodiscard]] int pick(u64 fraction, float least, double total) const;

  std::vector<float> scores_;
  std::vector<float> weights_;  ///< Probabilities over the largest.
  bool logits_;
  RowFilters filters_;
  bool valid_;
  int first_top_ = 0;
  float top_;
  float cut_;  ///< The least score that stays.
  double total_ = 0;
  double kept_ = 1;
};

}  // namespace pagewarp::sampling
