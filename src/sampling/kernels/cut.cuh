// The least score that a row's filters keep.
//
// The tops of the chunks bound it from below, so only the chunks that reach the bound are read
// again. If few tokens do, one block ranks them; if not, its cluster lists and searches them.
#pragma once

#include "sampling/kernels/candidates.cuh"
#include "sampling/kernels/guess.cuh"
#include "sampling/kernels/notes.cuh"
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

/// What the tops of the chunks say of the first filter, or kLeastScore.
PW_INLINE float bound_from_tops(const Chunks& chunks) {
  const int k = notes().filters.top_k;
  if (k > 0 ? 4 * k > 3 * chunks.count() : notes().filters.top_p >= 1) return kLeastScore;
  const Measure measure = measure_of(k > 0, notes().total);
  const u32 slack = (measure.limit / 16) + 4;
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

PW_INLINE float guess_of_cut(const Chunks& chunks) {
  const int k = notes().filters.top_k;
  if (k == 0 && notes().filters.top_p >= 1) return kLeastScore;
  const Sample sample(chunks);
  return k > 0 ? sample.below_top_k(k) : sample.below_top_p(dropped_weight());
}

/// The cut of top-k and then of top-p, from a bound or a guess of it.
PW_INLINE float search_cut(const Chunks& chunks, Cluster& cluster, Shortlist& list, float cut) {
  if (notes().filters.top_k == 0 && notes().filters.top_p >= 1) return cut;
  Search::clear_bins();
  Measure measure = measure_of(notes().filters.top_k > 0, notes().total);
  PW_NO_UNROLL
  while (true) {
    const bool found = Search::exact(chunks, list, cluster, measure, cut);
    const bool is_first_filter = measure.counts() || notes().filters.top_k == 0;
    if (!found && is_first_filter && cut > bound_from_weights(chunks)) {
      cut = bound_from_weights(chunks);  // The guess was too high.
      list.forget();
      continue;
    }
    if (!measure.counts() || notes().filters.top_p >= 1) return cut;
    measure = measure_of(false, notes().filters.joint ? notes().total : list.total(cut));
  }
}

/// Finds the cut of the filters in the notes, and calls `finish(tokens, cut)` with Candidates or a
/// Shortlist that has all that stays. Only the first block of the cluster calls it with the former.
template <class Finish>
PW_INLINE void apply_filters(const Problem& problem, Chunks& chunks, Cluster& cluster,
                             Finish finish) {
  const float from_tops = bound_from_tops(chunks);
  const float bound = greater(from_tops, bound_from_weights(chunks));
  Candidates candidates(chunks);
  if (candidates.gather(bound)) {
    if (cluster.rank() > 0) return;
    finish(candidates, greater(candidates.cut(notes().filters), min_p_cut(chunks)));
  } else {
    const float guess = from_tops > kLeastScore ? bound : greater(bound, guess_of_cut(chunks));
    Shortlist list(problem, chunks, cluster);
    finish(list, greater(search_cut(chunks, cluster, list, guess), min_p_cut(chunks)));
  }
}

}  // namespace pagewarp::sampling
