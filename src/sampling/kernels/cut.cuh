// The least score that a row's filters keep.
//
// The tops of the chunks, or a sample, give a score below it, and only the chunks that reach that
// are read again. If few tokens do, they go to one block, which ranks or searches them. If not,
// they stay in lists all over the cluster, which searches them together.
#pragma once

#include "sampling/kernels/candidates.cuh"
#include "sampling/kernels/guess.cuh"
#include "sampling/kernels/notes.cuh"
#include "sampling/kernels/ranking.cuh"
#include "sampling/kernels/search.cuh"
#include "sampling/kernels/shortlist.cuh"

namespace pagewarp::sampling {

PW_INLINE float min_p_cut(const Chunks& chunks) {
  return chunks.weights().score_of(notes().filters.min_p);
}

/// Top-p is a share of the weight `total`.
PW_INLINE Measure measure_of(bool top_k, float total) {
  const RowFilters filters = notes().filters;
  return top_k ? Measure::count(filters.top_k) : Measure::share(filters.top_p, total);
}

/// The weight that top-p drops, if it is a share of the whole row.
PW_INLINE float dropped_weight() { return (1 - notes().filters.top_p) * notes().total; }

/// A score from which the tops of the chunks alone reach the limit, or kLeastScore.
PW_INLINE float reached_by_tops(const Chunks& chunks, Measure measure) {
  const u32 slack = (measure.limit / 32) + 4;
  return Search::bound(chunks, measure, chunks.least_top(), slack, [&](auto visit) {
    chunks.for_each_own([&](float top, float /*mass*/) { visit(top); });
  });
}

/// No token below it stays, or decides what does.
PW_INLINE float bound_from_weights(const Chunks& chunks) {
  // Top-p may be a share of all that top-k leaves, which nothing must thin out first.
  if (notes().filters.top_p < 1 && !notes().filters.joint) return kLeastScore;
  const float too_light =
      0.9F * dropped_weight() * ptx::reciprocal(static_cast<float>(chunks.columns()));
  return chunks.weights().score_of(greater(too_light, notes().filters.min_p));
}

/// How many chunks a few more than k scattered tokens are likely to lie in.
PW_INLINE int chunks_of_tokens(int k, int chunks) {
  const auto all = static_cast<float>(chunks);
  const auto wanted = static_cast<float>(k);
  const float tokens = (1.0625F * wanted) + (4 * ptx::exp2(0.5F * ptx::log2(wanted)));
  return 1 + static_cast<int>(all - (all * ptx::exp2(-kLog2E * tokens * ptx::reciprocal(all))));
}

/// A score that is below the cut of the first filter: surely, or else very likely.
struct Estimate {
  float score;
  bool is_sure;
};

PW_INLINE Estimate estimate_cut(const Chunks& chunks) {
  const int k = notes().filters.top_k;
  if (k == 0 && notes().filters.top_p >= 1) return {kLeastScore, true};
  if (2 * k <= 3 * chunks.count()) {
    const bool is_sure = 2 * k <= chunks.count();
    Measure measure = measure_of(k > 0, notes().total);
    if (!is_sure) measure = Measure::count(chunks_of_tokens(k, chunks.count()));
    const float score = reached_by_tops(chunks, measure);
    // If fewer chunks than a small k have a token to draw, there is little to read.
    if (score > kLeastScore || (k > 0 && k <= kMostUnsharedK)) return {score, is_sure};
  }
  const Sample sample(chunks);
  return {k > 0 ? sample.below_top_k(k) : sample.below_top_p(dropped_weight()), false};
}

/// Raises a bound or a guess to the cut of top-k and then of top-p. Returns false if the guess was
/// too high for this list.
template <class List>
PW_INLINE bool search_cut(const Chunks& chunks, Cluster& cluster, List& list, float& cut,
                          bool is_guess) {
  if (notes().filters.top_k == 0 && notes().filters.top_p >= 1) return true;
  Measure measure = measure_of(notes().filters.top_k > 0, notes().total);
  PW_NO_UNROLL
  while (true) {
    const bool found = Search::exact(chunks, list, cluster, measure, cut);
    if (!found && is_guess) {
      if (!list.start_over()) return false;
      cut = kLeastScore;
      is_guess = false;
      continue;
    }
    is_guess = false;
    if (!measure.counts() || notes().filters.top_p >= 1) return true;
    measure = measure_of(false, notes().filters.joint ? notes().total : list.total(cut));
  }
}

/// Finds the cut of the filters in the notes, and calls `finish(tokens, cut)` with Candidates or a
/// Shortlist that has all that stays. The cluster may disband before that.
template <class Finish>
PW_INLINE void apply_filters(const Problem& problem, Chunks& chunks, Cluster& cluster,
                             Finish finish) {
  const Estimate estimate = estimate_cut(chunks);
  float cut = greater(estimate.score, bound_from_weights(chunks));
  const bool is_guess = !estimate.is_sure && cut == estimate.score && cut > kLeastScore;
  if (chunks.select(cut) <= kMostUnsharedChunks) {
    if (cluster.rank() > 0) return;
    cluster.disband();
  }
  Candidates candidates(problem, chunks);
  if (candidates.gather(cluster, cut)) {
    if (cluster.rank() > 0) return;
    cluster.disband();
    Cluster block = Cluster::alone();
    const bool ranks = estimate.is_sure && candidates.count() <= kMostRanked;
    if (ranks) cut = ranked_cut(chunks, candidates);
    if (ranks || search_cut(chunks, block, candidates, cut, is_guess)) {
      finish(candidates, greater(cut, min_p_cut(chunks)));
      return;
    }
  }
  Shortlist list(problem, chunks, cluster);
  search_cut(chunks, cluster, list, cut, is_guess);
  finish(list, greater(cut, min_p_cut(chunks)));
}

}  // namespace pagewarp::sampling
