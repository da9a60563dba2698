// Finds the cut among very few candidates by ranking them, each against each.
#pragma once

#include "sampling/kernels/candidates.cuh"
#include "sampling/kernels/notes.cuh"

namespace pagewarp::sampling {

constexpr int kMostRanked = 64;  ///< On an H100, a search is as quick for more.

/// Their scores, from the largest down. As many adjacent lanes as can be spared count the tokens
/// that come before one.
PW_INLINE SharedArray<float> ranked_scores(const Candidates& candidates) {
  const int count = candidates.count();
  const int shift = lesser(ptx::leading_zeros(count - 1) - ptx::leading_zeros(kRowThreads - 1), 5);
  const int place = ptx::thread_index() >> shift;
  const int part = ptx::thread_index() - (place << shift);
  const float score = Candidates::score(lesser(place, count - 1));
  int rank = 0;
  for (int i = place < count ? part : count; i < count; i += 1 << shift) {
    const float other = Candidates::score(i);
    rank += (i < place ? other >= score : other > score) ? 1 : 0;
  }
  PW_NO_UNROLL
  for (int mask = 1; mask < 1 << shift; mask *= 2) rank += ptx::shuffle_xor(rank, mask);
  if (part == 0 && place < count) Candidates::spare().set(rank, score);
  ptx::sync_block();
  return Candidates::spare();
}

/// The least score that top-k and top-p keep. Every thread calls it.
PW_INLINE float ranked_cut(const Chunks& chunks, Candidates& candidates) {
  const RowFilters filters = notes().filters;
  const int count = candidates.count();
  const SharedArray<float> scores = ranked_scores(candidates);
  const float kth = scores[(filters.top_k > 0 ? lesser(filters.top_k, count) : count) - 1];
  if (filters.top_p >= 1) return kth;
  const float score = ptx::thread_index() < count ? scores[ptx::thread_index()] : minus_infinity();
  const auto mass = candidates.team().scan(chunks.mass_from(kth, score));
  const float limit = filters.top_p * (filters.joint ? notes().total : weight_of(mass.total));
  const bool stays = score >= kth && (ptx::thread_index() == 0 || weight_of(mass.before) < limit);
  u32 inverted[1] = {stays ? ~key_of(score) : 0};
  candidates.team().max(inverted);
  return score_of_key(~inverted[0]);
}

}  // namespace pagewarp::sampling
