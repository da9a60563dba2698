// The routing of a batch, as the kernel and the CPU see it once it has been checked.
#pragma once

#include "device/order_key.h"
#include "device/types.h"

namespace pagewarp::routing {

constexpr int kMaxTokens = 1 << 24;
constexpr int kMaxExperts = 1024;
constexpr int kMaxPicks = 32;
constexpr int kMaxGroups = 32;
constexpr int kBlockTokens = 4;

/// As the public `Scoring`.
enum class Function : int { kSoftmax, kSigmoid, kIdentity };

struct Config {
  Element type;
  Function function;
  int experts;
  int groups;
  bool biased;
  Element bias_type;
  Element weight_type;

  [[nodiscard]] constexpr int group_size() const { return experts / groups; }
  [[nodiscard]] constexpr bool sums_two_best() const { return biased && group_size() > 1; }
  friend constexpr bool operator==(const Config&, const Config&) = default;
};

struct Rows {
  u8* data;
  i64 stride_bytes;

  [[nodiscard]] constexpr u8* row(int token) const { return data + (token * stride_bytes); }
};

struct Problem {
  Rows logits;
  Rows ids;
  Rows weights;
  const u8* bias;
  int* places;  ///< Optional, for vLLM: [token, pick] receives pick * tokens + token.
  int tokens;
  int picks;
  int kept_groups;
  float scale;
  bool renormalize;
  bool wide_ids;
};

using Key = OrderKey<Element::kF32>;

/// A softmax is still to be divided by its sum. `largest` is of the token's logits.
template <class Exp>
constexpr float raw_score(Function function, float logit, float largest, Exp exp) {
  if (logit != logit) return 0;
  if (function == Function::kSoftmax) return logit == largest ? 1 : exp(logit - largest);
  return function == Function::kSigmoid ? 1 / (1 + exp(-logit)) : logit;
}

constexpr float share_of(float part, float sum) { return sum == 0 ? part : part / sum; }

/// Without a bias the logits give the order, as scores that round to one float would not.
constexpr float merit_of(bool biased, float logit, float score, float bias) {
  return biased && logit == logit ? score + bias : logit;
}

}  // namespace pagewarp::routing
