#include "routing/cpu.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "core/float_formats.h"
#include "core/threads.h"

namespace pagewarp::routing {
namespace {

constexpr int kTaskTokens = 64;

u32 key_of(float value) { return Key::of(std::bit_cast<u32>(value)); }

/// Leaves the `count` best of `indices` in order, with ties to the lower.
void keep_best(std::vector<int>& indices, int count, std::span<const float> merits) {
  std::ranges::partial_sort(indices, indices.begin() + count, [&](int a, int b) {
    return key_of(merits[a]) == key_of(merits[b]) ? a < b : key_of(merits[a]) > key_of(merits[b]);
  });
  indices.resize(count);
}

std::vector<int> run_from(int first, int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

class Router {
 public:
  Router(const Config& config, const Problem& problem)
      : config_(config),
        problem_(problem),
        biases_(config.experts),
        scores_(config.experts),
        merits_(config.experts) {
    if (config.biased) widen_row(config.bias_type, problem.bias, config.experts, biases_.data());
  }

  void route(int token) {
    score(token);
    std::vector<int> experts = candidates();
    keep_best(experts, problem_.picks, merits_);
    store(token, experts);
  }

 private:
  void score(int token) {
    std::vector<float>& logits = merits_;
    widen_row(config_.type, problem_.logits.row(token), config_.experts, logits.data());
    const float largest = std::ranges::max(logits, {}, key_of);
    std::ranges::transform(logits, scores_.begin(), [&](float logit) {
      return raw_score(config_.function, logit, largest, [](float x) { return std::exp(x); });
    });
    const double sum = config_.function == Function::kSoftmax
                           ? std::accumulate(scores_.begin(), scores_.end(), 0.0)
                           : 1;
    for (int expert = 0; expert < config_.experts; ++expert) {
      scores_[expert] = share_of(scores_[expert], static_cast<float>(sum));
      merits_[expert] = merit_of(config_.biased, logits[expert], scores_[expert], biases_[expert]);
    }
  }

  /// The experts of the best groups.
  [[nodiscard]] std::vector<int> candidates() const {
    const int size = config_.group_size();
    std::array<float, kMaxGroups> worths{};
    for (int group = 0; group < config_.groups; ++group) {
      std::vector<int> best = run_from(group * size, size);
      keep_best(best, config_.sums_two_best() ? 2 : 1, merits_);
      for (const int expert : best) worths[group] += merits_[expert];
    }
    std::vector<int> groups = run_from(0, config_.groups);
    keep_best(groups, problem_.kept_groups, worths);
    std::vector<int> experts;
    for (const int group : groups) {
      for (int i = 0; i < size; ++i) experts.push_back((group * size) + i);
    }
    return experts;
  }

  void store(int token, std::span<const int> experts) const {
    float sum = 0;
    for (const int expert : experts) sum += scores_[expert];
    std::array<float, kMaxPicks> weights{};
    for (int pick = 0; pick < problem_.picks; ++pick) {
      weights[pick] =
          share_of(scores_[experts[pick]], problem_.renormalize ? sum : 1) * problem_.scale;
      if (problem_.places != nullptr) {
        problem_.places[(i64{token} * problem_.picks) + pick] = (pick * problem_.tokens) + token;
      }
    }
    narrow_row(config_.weight_type, weights.data(), problem_.picks, problem_.weights.row(token));
    if (problem_.wide_ids) {
      std::ranges::copy(experts, reinterpret_cast<i64*>(problem_.ids.row(token)));
    } else {
      std::ranges::copy(experts, reinterpret_cast<int*>(problem_.ids.row(token)));
    }
  }

  const Config& config_;
  const Problem& problem_;
  std::vector<float> biases_;
  std::vector<float> scores_;
  std::vector<float> merits_;
};

}  // namespace

void run_on_cpu(const Config& config, const Problem& problem) {
  parallel_runs(problem.tokens, kTaskTokens, [&](int first, int end) {
    Router router(config, problem);
    for (int token = first; token < end; ++token) router.route(token);
  });
}

}  // namespace pagewarp::routing
