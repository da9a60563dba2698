#include "sampling/cpu_row.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <limits>
#include <utility>

namespace pagewarp::sampling {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Weighted {
  float score;
  float weight;
};

}  // namespace

Distribution::Distribution(std::vector<float> scores, bool logits, const RowFilters& filters)
    : scores_(std::move(scores)),
      logits_(logits),
      filters_(filters),
      valid_(filters.valid),
      top_(logits ? -kInfinity : 0),
      cut_(-kInfinity) {
  for (std::size_t i = 0; i < scores_.size(); ++i) {
    valid_ = valid_ && scores_[i] < kInfinity;
    if (scores_[i] > top_) {
      top_ = scores_[i];
      first_top_ = static_cast<int>(i);
    }
  }
  valid_ = valid_ && top_ >= (logits ? -kLargestFloat : kLeastNormalFloat);
  if (!valid_) return;

  weights_.resize(scores_.size());
  std::ranges::transform(scores_, weights_.begin(), [&](float score) {
    return logits ? std::exp2((score - top_) * filters.scale) : score / top_;
  });
  total_ = weight_from(cut_);
  if (filters.greedy) return;
  if (filters.top_k > 0) cut_ = top_k_cut();
  if (filters.top_p < 1) cut_ = top_p_cut(cut_);
  if (filters.min_p > 0) {
    const float p = filters.min_p;
    cut_ = std::max(cut_, logits ? top_ + (std::log2(p) / filters.scale) : top_ * p);
  }
  kept_ = cut_ > -kInfinity ? weight_from(cut_) : total_;
}

int Distribution::draw(const RandomStream& stream) const {
  if (!valid_ || filters_.greedy) return first_top_;
  for (int i = 0; filters_.top_k == 0 && i < kTries; ++i) {
    const int column = draw_unfiltered(stream.fraction(i));
    if (stays(column)) return column;
  }
  return pick(stream.fraction(kLastPick), cut_, kept_);
}

int Distribution::draw_unfiltered(u64 fraction) const {
  return valid_ ? pick(fraction, -kInfinity, total_) : first_top_;
}

float Distribution::log_prob(int column) const {
  if (!valid_) return kNan;
  const double score = scores_[column];
  const double log_weight =
      logits_ ? (score - top_) * filters_.scale / kLog2E : std::log(score / top_);
  return static_cast<float>(log_weight - std::log(total_));
}

float Distribution::probability(int column) const {
  if (!valid_) return kNan;
  return stays(column) ? static_cast<float>(weights_[column] / kept_) : 0;
}

float Distribution::masked_score(int column) const {
  return !valid_ || stays(column) ? scores_[column] : -kInfinity;
}

bool Distribution::stays(int column) const {
  return filters_.greedy ? column == first_top_ : scores_[column] >= cut_;
}

float Distribution::top_k_cut() const {
  std::vector<float> scores = scores_;
  const auto kth = scores.begin() + (filters_.top_k - 1);
  std::ranges::nth_element(scores, kth, std::greater{});
  return *kth;
}

/// Halves the tokens from `least` up until one is left: that at which their weight reaches top-p.
float Distribution::top_p_cut(float least) const {
  double left = filters_.top_p * (filters_.joint ? total_ : weight_from(least));
  // Tokens this light cannot add up to what top-p drops.
  const double light = (1 - filters_.top_p) / (2.0 * static_cast<double>(scores_.size()));
  std::vector<Weighted> tokens;
  for (std::size_t i = 0; i < scores_.size(); ++i) {
    if (scores_[i] >= least && weights_[i] >= light) tokens.push_back({scores_[i], weights_[i]});
  }
  auto first = tokens.begin();
  for (auto end = tokens.end(); end - first > 1;) {
    const auto middle = first + ((end - first) / 2);
    std::ranges::nth_element(first, middle, end, std::greater{}, &Weighted::score);
    double upper = 0;
    for (auto token = first; token != middle; ++token) upper += token->weight;
    if (upper >= left) {
      end = middle;
    } else {
      left -= upper;
      first = middle;
    }
  }
  return first->score;
}

double Distribution::weight_from(float least) const {
  double total = 0;
  for (std::size_t i = 0; i < scores_.size(); ++i) total += scores_[i] >= least ? weights_[i] : 0;
  return total;
}

int Distribution::pick(u64 fraction, float least, double total) const {
  const double target = static_cast<double>(fraction >> 11) * 0x1p-53 * total;
  double through = 0;
  for (std::size_t i = 0; i < scores_.size(); ++i) {
    through += scores_[i] >= least ? weights_[i] : 0;
    if (through > target) return static_cast<int>(i);
  }
  return first_top_;
}

}  // namespace pagewarp::sampling
