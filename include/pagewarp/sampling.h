// Tokens from logits or probabilities.
//
// A row's distribution is softmax(logits / temperature), or its probabilities over their sum.
// Filters drop its least likely tokens, and equal scores always stay or go together.
//
// A row is invalid if it holds NaN or +inf, has no token of positive probability, or has a setting
// that is NaN or a temperature that is negative or infinite. It never affects another row.
//
// Scores are kFloat32, kFloat16 or kBFloat16, with a last axis of stride 1 and of 1 to 2^20 tokens.
// On a GPU each call only enqueues kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pagewarp/error.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

/// Negative probabilities count as 0.
enum class ScoreKind : std::uint8_t { kLogits, kProbabilities };

/// `value` for every row, unless `tensor` is given. That has one element, or one for each row.
template <class T>
struct PerRow {
  T value{};
  TensorView tensor;
};

/// A token stays if it passes every filter. Tensors are float32, but int32 or int64 for `top_k`. In
/// a tensor, `top_p` and `min_p` are clamped to their range and a negative `top_k` is 0.
struct SamplingFilters {
  /// For logits only. 0 is greedy: only the first of the largest logits stays.
  PerRow<float> temperature{1, {}};
  /// Fewer than this many tokens are likelier. 0 is no limit.
  PerRow<std::int64_t> top_k{0, {}};
  /// The likelier tokens hold less than this share, from 0 to 1, of what `top_k` left. The
  /// likeliest token always passes.
  PerRow<float> top_p{1, {}};
  /// It is at least this many times, from 0 to 1, as likely as the likeliest token.
  PerRow<float> min_p{0, {}};
  /// Whether `top_p` is a share of the whole row instead.
  bool joint = false;
};

/// A draw depends on its seed and its offset. Draws that share one seed also depend on their place
/// in the batch. Tensors are int64 or uint64, and their rows are the draws.
struct RandomState {
  PerRow<std::int64_t> seed;
  PerRow<std::int64_t> offset;
  /// Whether the call then adds 1 to `offset.tensor`, so that each replay of a graph draws afresh.
  bool advance = false;
};

/// The workspace, of any content, that each call below needs for so many rows or requests.
std::size_t sampling_workspace_bytes(Device device, std::int64_t rows, std::int64_t vocabulary);

struct SampleTensors {
  TensorView scores;  ///< [rows, vocabulary]
  ScoreKind kind = ScoreKind::kLogits;
  /// Optional: int32 or int64 [draws], the row of each draw. Filters belong to rows, not to draws.
  TensorView rows;
  /// int32 or int64 [draws]. An invalid row gives the first of its largest numbers, or else 0.
  TensorView tokens;
  /// Optional: float32 [draws], after the temperature (1 if greedy) and before the filters. NaN for
  /// an invalid row.
  TensorView log_probs;
  TensorView valid;  ///< Optional: bool [draws]; false if the row is invalid or does not exist
  TensorView workspace;
};

void sample(const SampleTensors& tensors, const SamplingFilters& filters, const RandomState& random,
            Stream stream = nullptr);

struct FilterTensors {
  TensorView scores;  ///< [rows, vocabulary]
  ScoreKind kind = ScoreKind::kLogits;
  /// [rows, vocabulary], float32 or of the type of `scores`. It may be `scores` itself.
  TensorView out;
  /// Probabilities sum to 1, and are NaN in an invalid row. Logits, which need logits as `scores`,
  /// are copied, with -inf for each token that a valid row drops.
  ScoreKind out_kind = ScoreKind::kProbabilities;
  TensorView valid;  ///< Optional: bool [rows]
  TensorView workspace;
};

/// Writes the distribution that `sample` draws from.
void filter_scores(const FilterTensors& tensors, const SamplingFilters& filters,
                   Stream stream = nullptr);

/// Each request has a chain of n draft tokens, for n from 0 to 1024. Rows of probabilities sum
/// to 1.
struct DraftTensors {
  TensorView draft_probs;  ///< [requests, n, vocabulary]
  /// int32 or int64 [requests, n]. One outside the vocabulary, such as -1, ends the chain.
  TensorView draft_tokens;
  TensorView target_probs;  ///< [requests, n + 1, vocabulary], of the type of `draft_probs`
  /// int32 or int64 [requests, n + 1]: the drafts before the first refusal, a new token, then -1s.
  TensorView tokens;
  /// Optional: int32 or int64 [requests]. The number of drafts in `tokens` is added to it.
  TensorView emitted;
  /// Optional, likewise: the number of drafts that pass their own test, even after a refusal.
  TensorView accepted;
  TensorView valid;  ///< Optional: bool [requests]; false if the new token's row is invalid
  TensorView workspace;
};

/// Chain speculative sampling: drafts drawn from `draft_probs` give tokens of `target_probs`.
void verify_drafts(const DraftTensors& tensors, const RandomState& random, Stream stream = nullptr);

}  // namespace pagewarp
