// The least score that a row's filters keep.
//
// The tops of the chunks bound it from below, so only the chunks that reach the bound are read
// again. If few tokens do, the rest happens in shared memory; if not, by passes over those chunks.
#pragma once

#include "sampling/kernels/candidates.cuh"
#include "sampling/kernels/notes.cuh"
#include "sampling/kernels/search.cuh"

namespace pagewarp::sampling {

PW_INLINE float min_p_cut(const Chunks& chunks) {
  return chunks.weights().score_of(notes().filters.min_p);
}

PW_INLINE Measure measure_of(const Chunks& chunks, bool top_k) {
  const RowFilters filters = notes().filters;
  return top_k ? Measure::count(filters.top_k) : Measure::share(filters.top_p, chunks.total());
}

/// All the tokens below it together have less weight than top-p drops.
PW_INLINE float least_in_top_p(const Chunks& chunks) {
  const float dropped = (1 - notes().filters.top_p) * chunks.total();
  const float tokens = static_cast<float>(chunks.columns());
  return chunks.weights().score_of(0.9F * dropped * ptx::reciprocal(tokens));
}

/// The cut of top-k and then of top-p, given a bound, by passes over the chunks.
PW_INLINE float search_cut(Chunks& chunks, float cut) {
  PW_NO_UNROLL
  for (bool top_k = notes().filters.top_k > 0;; top_k = false) {
    if (!top_k) cut = greater(cut, least_in_top_p(chunks));
    cut = Search::exact(chunks, measure_of(chunks, top_k), cut);
    if (!top_k || notes().filters.top_p >= 1) return cut;
    if (!notes().filters.joint) chunks.drop_below(cut);
  }
}

/// Finds the cut of the filters in the notes. Then it calls either `few(candidates, cut)`, with
/// candidates that hold all that stays, or `many(cut)`, with the rest dropped from the chunks.
template <class Few, class Many>
PW_INLINE void apply_filters(Chunks& chunks, Few few, Many many) {
  float cut = kLeastScore;
  if (notes().filters.top_k > 0 || notes().filters.top_p < 1) {
    cut = Search::bound(chunks, measure_of(chunks, notes().filters.top_k > 0));
    // Top-p may be a share of all that top-k leaves, which min-p must not thin out first.
    if (notes().filters.joint || notes().filters.top_p >= 1) cut = greater(cut, min_p_cut(chunks));
    Candidates candidates(chunks);
    if (candidates.gather(cut)) {
      few(candidates, greater(candidates.cut(notes().filters), min_p_cut(chunks)));
      return;
    }
    cut = search_cut(chunks, cut);
  }
  cut = greater(cut, min_p_cut(chunks));
  chunks.drop_below(cut);
  many(cut);
}

}  // namespace pagewarp::sampling
