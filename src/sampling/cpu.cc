#include "sampling/cpu.h"

#include <limits>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/float_formats.h"
#include "core/threads.h"
#include "sampling/cpu_row.h"

namespace pagewarp::sampling {
namespace {

constexpr int kTaskScores = 1 << 16;

struct HostMemory {
  template <class T>
  static T load(const T* address) {
    return *address;
  }
  template <class T>
  static void store(T* address, T value) {
    *address = value;
  }
};
constexpr HostMemory kHost;

template <Element kType>
using Code = std::conditional_t<kType == Element::kF32, u32, u16>;

template <Element kType>
float score_at(const Strided& scores, int row, int position, i64 column) {
  return float_from_code<kType>(scores.at<Code<kType>>(row, position)[column]);
}

template <Element kType>
Distribution distribution_of(const Problem& problem, int row, bool logits) {
  std::vector<float> scores(problem.vocabulary);
  for (int i = 0; i < problem.vocabulary; ++i) {
    const float score = score_at<kType>(problem.scores, row, 0, i);
    scores[i] = logits ? score : greater(score, 0.0F);
  }
  return {std::move(scores), logits, problem.filters_of(kHost, row)};
}

template <Element kType>
void draw(const Problem& problem, bool logits, int first, int end) {
  std::optional<Distribution> distribution;
  for (int i = first, last_row = -1; i < end; ++i) {
    const int row = problem.row_of(kHost, i);
    if (row != last_row) {
      distribution.reset();
      if (row >= 0) distribution = distribution_of<kType>(problem, row, logits);
      last_row = row;
    }
    const int token = distribution ? distribution->draw(problem.stream_of(kHost, i)) : 0;
    problem.tokens.set_integer(kHost, token, i);
    problem.set_valid(kHost, i, distribution && distribution->valid());
    if (!problem.log_probs.given()) continue;
    *problem.log_probs.at<float>(i) =
        distribution ? distribution->log_prob(token) : std::numeric_limits<float>::quiet_NaN();
  }
}

template <Element kType>
void write_row(const Problem& problem, bool logits, int row) {
  const Distribution distribution = distribution_of<kType>(problem, row, logits);
  problem.set_valid(kHost, row, distribution.valid());
  for (int i = 0; i < problem.vocabulary; ++i) {
    const float value =
        problem.logits_out ? distribution.masked_score(i) : distribution.probability(i);
    if (problem.float32_out) {
      problem.out.at<float>(row)[i] = value;
    } else {
      problem.out.at<Code<kType>>(row)[i] = static_cast<Code<kType>>(code_from_float<kType>(value));
    }
  }
}

/// Writes all the results of a request but the new token.
template <Element kType>
Refusal test_drafts(const Problem& problem, int request, const RandomStream& stream) {
  Refusal refusal{-1, 0};
  int accepted = 0;
  for (int i = 0; i <= problem.drafts; ++i) {
    const i64 token = i < problem.drafts ? problem.draft_tokens.integer(kHost, request, i) : -1;
    const bool is_draft = token >= 0 && token < problem.vocabulary;
    const bool passes =
        is_draft && accepts_draft(stream.fraction(kFirstDraftTest + i),
                                  score_at<kType>(problem.draft_probs, request, i, token),
                                  score_at<kType>(problem.scores, request, i, token));
    accepted += passes ? 1 : 0;
    if (!passes && refusal.position < 0) refusal = {i, is_draft ? 1 : 0};
    problem.tokens.set_integer(kHost, refusal.position < 0 ? token : -1, request, i);
  }
  problem.emitted.add(kHost, refusal.position, request);
  problem.accepted.add(kHost, accepted, request);
  return refusal;
}

template <Element kType>
void verify(const Problem& problem, int request) {
  const RandomStream stream = problem.stream_of(kHost, request);
  const auto [position, has_draft] = test_drafts<kType>(problem, request, stream);
  std::vector<float> residual(problem.vocabulary);
  for (int i = 0; i < problem.vocabulary; ++i) {
    residual[i] = residual_of(
        score_at<kType>(problem.scores, request, position, i),
        has_draft != 0 ? score_at<kType>(problem.draft_probs, request, position, i) : 0);
  }
  const Distribution distribution(std::move(residual), false, problem.filters_of(kHost, request));
  const int token = distribution.draw_unfiltered(stream.fraction(kResidualPick));
  problem.tokens.set_integer(kHost, token, request, position);
  problem.set_valid(kHost, request, distribution.valid());
}

template <Element kType>
void run(Source source, const Problem& problem) {
  const bool logits = source == Source::kLogits;
  parallel_runs(problem.draws, ceil_div(kTaskScores, problem.vocabulary), [&](int first, int end) {
    if (source == Source::kResidual) {
      for (int request = first; request < end; ++request) verify<kType>(problem, request);
    } else if (problem.out.given()) {
      for (int row = first; row < end; ++row) write_row<kType>(problem, logits, row);
    } else {
      draw<kType>(problem, logits, first, end);
    }
  });
  for (int i = 0; i < problem.advanced_offsets; ++i) problem.offset.tensor.add(kHost, 1, i);
}

}  // namespace

void run_on_cpu(Config config, const Problem& problem) {
  if (config.type == Element::kF32) {
    run<Element::kF32>(config.source, problem);
  } else if (config.type == Element::kF16) {
    run<Element::kF16>(config.source, problem);
  } else {
    run<Element::kBF16>(config.source, problem);
  }
}

}  // namespace pagewarp::sampling
