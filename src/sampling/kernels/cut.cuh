// The least score that a row's filters keep.
//
// The tops of the chunks bound it from below, so only the chunks that reach the bound are read
// again. If few tokens do, the rest happens in shared memory; if not, by passes over those chunks.
#pragma once

#include "sampling/kernels/candidates.cuh"
#include "sampling/kernels/search.cuh"

namespace pagewarp::sampling {

struct Cut {
  float score;
  bool in_candidates;  ///< Whether they hold all that stays. If not, the chunks hold just that.
};

PW_INLINE Cut find_cut(Chunks& chunks, Candidates& candidates, const RowFilters& filters) {
  const float min_p_cut = chunks.weights().score_of(filters.min_p);
  bool counting = filters.top_k > 0;
  const auto measure = [&] {
    return counting ? Measure::count(filters.top_k) : Measure::share(filters.top_p, chunks.total());
  };
  float cut = kLeastScore;
  if (counting || filters.top_p < 1) {
    cut = Search::bound(chunks, measure());
    // Top-p may be a share of all that top-k leaves, which min-p must not thin out first.
    if (filters.joint || filters.top_p >= 1) cut = greater(cut, min_p_cut);
    if (candidates.gather(cut)) return {greater(candidates.cut(filters), min_p_cut), true};
    PW_NO_UNROLL
    while (true) {
      cut = Search::exact(chunks, measure(), cut);
      if (!counting || filters.top_p >= 1) break;
      if (!filters.joint) chunks.drop_below(cut);
      counting = false;
    }
  }
  cut = greater(cut, min_p_cut);
  chunks.drop_below(cut);
  return {cut, false};
}

}  // namespace pagewarp::sampling
