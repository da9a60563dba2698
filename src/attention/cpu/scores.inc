// From dot products to weights. `scores` is [key][vectors], for the places `span` of a tile.

inline void scale_and_cap(const Problem& problem, int count, Floats* scores) {
  for (int i = 0; i < count; ++i) scores[i] *= problem.scale;
  if ((problem.features & kSoftCap) == 0) return;
  for (int i = 0; i < count; ++i) scores[i] = capped(scores[i], problem.soft_cap);
}

/// It is a pass of its own because a sum of two products can be fused in two ways, and compilers
/// choose differently for each vector of a panel.
inline void add_alibi(const Panel& panel, int first_key, KeyRange span, Floats* scores) {
  for (int key = first_key + span.begin; key < first_key + span.end; ++key) {
    for (int n = 0; n < panel.vectors; ++n, ++scores) {
      *scores += panel.slope[n] * __builtin_convertvector(key - panel.nearest_key[n], Floats);
    }
  }
}

inline void hide_unseen_keys(const Panel& panel, KeyRange span, Floats* scores) {
  for (int i = span.begin; i < span.end; ++i) {
    for (int n = 0; n < panel.vectors; ++n, ++scores) {
      *scores = (panel.seen[i / 32][n] & (1U << (i % 32))) != 0 ? *scores : splat(-kInfinity);
    }
  }
}

/// Turns scores into weights, and rescales what the panel has summed so far to the new maximum.
inline void update_softmax(Panel& panel, float scale, int value_dim, int keys, Floats* scores) {
  const int width = panel.vectors;
  const float log2_scale = std::min(scale, 0x1p127F) * std::numbers::log2e_v<float>;
  for (int n = 0; n < width; ++n) {
    Floats top = panel.max_score[n];
    for (int i = n; i < keys * width; i += width) top = scores[i] > top ? scores[i] : top;
    const Floats base = top == -kInfinity ? Floats{} : top;  // Avoids -inf minus -inf.
    Floats sum{};
    for (int i = n; i < keys * width; i += width) {
      scores[i] = exp2_of_negative((scores[i] - base) * log2_scale);
      sum += scores[i];
    }
    const Floats decay = exp2_of_negative((panel.max_score[n] - base) * log2_scale);
    panel.max_score[n] = top;
    panel.weight_sum[n] = panel.weight_sum[n] * decay + sum;
    for (int i = n; i < value_dim * width; i += width) panel.output[i] *= decay;
  }
}

/// Panels of every width share one copy, so that a compiler cannot fuse their sums differently.
[[gnu::noinline]] inline void weigh_keys(const Problem& problem, int value_dim, int first_key,
                                         KeyRange span, Panel& panel, Floats* scores) {
  const int keys = span.end - span.begin;
  if ((problem.features & (kSoftCap | kAlibi)) != 0)
    scale_and_cap(problem, keys * panel.vectors, scores);
  if ((problem.features & kAlibi) != 0) add_alibi(panel, first_key, span, scores);
  if (panel.seen_by_all != ~KeySet{0}) hide_unseen_keys(panel, span, scores);
  update_softmax(panel, softmax_scale(problem), value_dim, keys, scores);
}
