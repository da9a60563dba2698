// One task of attention, with an online softmax in float32. cpu_task.cc includes this file once
// for each vector width, kLanes.
//
// Each lane of a vector is one query row. So scores are [key][row] and outputs [column][row], the
// softmax never reduces across lanes, and K and V are used as they lie, one broadcast at a time:
//
//   scores[key]    = sum over columns of K[key][column] * queries[column]
//   output[column] = sum over keys    of V[key][column] * weights[key]

#include "attention/cpu_vectors.inc"

constexpr int kTileKeys = 64;
constexpr int kMaxHeadDim = 256;
constexpr int kPanelVectors = 3;  // A block of 4 x 3 sums and its operands fill 16 registers.
constexpr int kPanelRows = kPanelVectors * kLanes;
constexpr int kPrefetchKeys = 8;
static_assert(kTaskRows % kPanelRows == 0);

/// The rows that are computed together. Its arrays are [any][vectors], and unused lanes see no key.
struct Panel {
  int vectors;
  KeyRange keys_of_any;
  KeyRange keys_of_all;
  Ints first_key[kPanelVectors];
  Ints end_key[kPanelVectors];
  Floats max_score[kPanelVectors];  ///< Before the scale, which is positive.
  Floats weight_sum[kPanelVectors];
  Floats queries[kMaxHeadDim * kPanelVectors];
  Floats output[kMaxHeadDim * kPanelVectors];
};

/// Keys [first, first + count) of the request, as rows of head_dim floats.
struct KvTile {
  int first;
  int count;
  alignas(64) float keys[kTileKeys * kMaxHeadDim];
  alignas(64) float values[kTileKeys * kMaxHeadDim];
};

struct Scratch {
  Panel panels[kTaskRows / kPanelRows];
  KvTile tile;
};

struct RowPlace {
  int token;  ///< In the request.
  int head;
};

inline RowPlace place_of(const Problem& problem, const Task& task, int row) {
  const int packed = task.first_row + row;
  const int token = problem.group.quotient(packed);
  return {token, packed + ((task.kv_head - token) * problem.group.value)};
}

inline void start_panel(const Problem& problem, const Task& task, int first_row, Panel& panel) {
  const int rows = std::min(kPanelRows, task.rows - first_row);
  const int vectors = ceil_div(rows, kLanes);
  const int first_token = place_of(problem, task, first_row).token;
  const int last_token = place_of(problem, task, first_row + rows - 1).token;
  panel.vectors = vectors;
  panel.keys_of_any = problem.visibility.keys_of_any(task.request, first_token, last_token);
  panel.keys_of_all = problem.visibility.keys_of_all(task.request, first_token, last_token);
  for (int n = 0; n < vectors; ++n) {
    panel.first_key[n] = panel.end_key[n] = Ints{};
    panel.max_score[n] = splat(-kInfinity);
    panel.weight_sum[n] = Floats{};
  }
  for (int i = 0; i < task.head_dim * vectors; ++i) panel.queries[i] = panel.output[i] = Floats{};

  for (int row = 0; row < rows; ++row) {
    const auto [token, head] = place_of(problem, task, first_row + row);
    const int n = row / kLanes;
    const int lane = row % kLanes;
    const KeyRange keys = problem.visibility.keys_of(task.request, token);
    panel.first_key[n][lane] = keys.begin;
    panel.end_key[n][lane] = keys.end;
    float query[kMaxHeadDim];
    widen_row(task.element, problem.q.row(task.request.query_start + token, head), task.head_dim,
              query);
    for (int d = 0; d < task.head_dim; ++d) panel.queries[(d * vectors) + n][lane] = query[d];
  }
}

struct KvSource {
  const u8* key;  ///< Null on a page outside the cache.
  const u8* value;
};

inline KvSource find_key(const Problem& problem, const Task& task, int key) {
  const bool paged = task.request.pages != nullptr;
  const int page = paged ? task.request.pages[key / problem.page_slots] : 0;
  const int slot = paged ? key % problem.page_slots : task.request.kv_start + key;
  if (page < 0 || page >= problem.cache_pages) return {};
  return {problem.k.row(page, slot, task.kv_head), problem.v.row(page, slot, task.kv_head)};
}

/// Rows of one head lie far apart, where the hardware's prefetcher does not follow.
inline void prefetch(KvSource source, int head_dim) {
  if (source.key == nullptr) return;
  for (int offset = 0; offset < 2 * head_dim; offset += 64) {
    __builtin_prefetch(source.key + offset);
    __builtin_prefetch(source.value + offset);
  }
}

/// Reads no slot from `end_key` on, so what unused slots hold cannot matter. Returns faults.
inline u32 load_tile(const Problem& problem, const Task& task, int first, int end_key,
                     KvTile& tile) {
  u32 faults = 0;
  tile.first = first;
  tile.count = std::min(kTileKeys, end_key - first);
  float* keys = tile.keys;
  float* values = tile.values;
  for (int key = first; key < first + round_up(tile.count, 8); ++key) {
    if (key + kPrefetchKeys < end_key) {
      prefetch(find_key(problem, task, key + kPrefetchKeys), task.head_dim);
    }
    const KvSource source = key < end_key ? find_key(problem, task, key) : KvSource{};
    if (source.key != nullptr) {
      widen_row(task.element, source.key, task.head_dim, keys);
      widen_row(task.element, source.value, task.head_dim, values);
    } else {
      if (key < end_key) faults |= kBadPageId;
      std::fill_n(keys, task.head_dim, 0.0F);
      std::fill_n(values, task.head_dim, 0.0F);
    }
    keys += task.head_dim;
    values += task.head_dim;
  }
  return faults;
}

inline void hide_unseen_keys(const Panel& panel, int first_key, int keys, Floats* scores) {
  for (int key = first_key; key < first_key + keys; ++key) {
    for (int n = 0; n < panel.vectors; ++n, ++scores) {
      const Floats from_first = key >= panel.first_key[n] ? *scores : splat(-kInfinity);
      *scores = key < panel.end_key[n] ? from_first : splat(-kInfinity);
    }
  }
}

/// Turns scores into weights, and rescales what the panel has summed so far to the new maximum.
inline void update_softmax(Panel& panel, float scale, int head_dim, int keys, Floats* scores) {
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
    for (int i = n; i < head_dim * width; i += width) panel.output[i] *= decay;
  }
}

template <int kWidth>
inline void add_tile(const KvTile& tile, float scale, int head_dim, Panel& panel) {
  constexpr int kHeight = kWidth == 1 ? 8 : 4;  // At least 8 sums hide the latency of an FMA.
  const int keys = std::min(tile.count, panel.keys_of_any.end - tile.first);
  if (keys <= 0) return;
  Floats scores[kTileKeys * kWidth] = {};
  for (std::ptrdiff_t key = 0; key < keys; key += kHeight) {
    multiply_add<kHeight, kWidth>(tile.keys + (key * head_dim), head_dim, 1, panel.queries,
                                  head_dim, scores + (key * kWidth));
  }
  if (tile.first < panel.keys_of_all.begin || tile.first + keys > panel.keys_of_all.end) {
    hide_unseen_keys(panel, tile.first, keys, scores);
  }
  update_softmax(panel, scale, head_dim, keys, scores);
  for (std::ptrdiff_t column = 0; column < head_dim; column += kHeight) {
    multiply_add<kHeight, kWidth>(tile.values + column, 1, head_dim, scores, keys,
                                  panel.output + (column * kWidth));
  }
}

inline void store_panel(const Problem& problem, const Task& task, int first_row,
                        const Panel& panel) {
  for (int n = 0; n < panel.vectors; ++n) {
    const Floats sum = panel.weight_sum[n];
    const Floats inverse = 1.0F / sum;
    Bits columns[kMaxHeadDim];
    for (int d = 0; d < task.head_dim; ++d) {
      const Floats mean = panel.output[(d * panel.vectors) + n] * inverse;
      columns[d] = narrow(task.element, sum == 0.0F ? Floats{} : mean);
    }
    const int row = first_row + (n * kLanes);
    for (int lane = 0; lane < std::min(kLanes, task.rows - row); ++lane) {
      const RowPlace place = place_of(problem, task, row + lane);
      const int token = task.request.query_start + place.token;
      auto* out = reinterpret_cast<u16*>(problem.out.row(token, place.head));
      for (int d = 0; d < task.head_dim; ++d) out[d] = static_cast<u16>(columns[d][lane]);
      if (problem.lse.data == nullptr) continue;
      *reinterpret_cast<float*>(problem.lse.row(token, place.head)) =
          (panel.max_score[n][lane] * problem.scale) + std::log(sum[lane]);
    }
  }
}

inline u32 attend(const Problem& problem, const Task& task) {
  // Too large for the stack of a caller's thread.
  thread_local const auto scratch = std::make_unique<Scratch>();
  Panel* const panels = scratch->panels;
  KvTile& tile = scratch->tile;
  const int count = ceil_div(task.rows, kPanelRows);
  for (int p = 0; p < count; ++p) start_panel(problem, task, p * kPanelRows, panels[p]);

  u32 faults = 0;
  const int end_key = panels[count - 1].keys_of_any.end;
  for (int first = panels[0].keys_of_any.begin; first < end_key; first += kTileKeys) {
    faults |= load_tile(problem, task, first, end_key, tile);
    for (int p = 0; p < count; ++p) {
      constexpr decltype(&add_tile<1>) kAddTile[kPanelVectors] = {add_tile<1>, add_tile<2>,
                                                                  add_tile<3>};
      kAddTile[panels[p].vectors - 1](tile, problem.scale, task.head_dim, panels[p]);
    }
  }
  for (int p = 0; p < count; ++p) store_panel(problem, task, p * kPanelRows, panels[p]);
  return faults;
}
