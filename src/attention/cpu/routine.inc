// One task of attention, with an online softmax in float32. task.cc includes this file once for
// each vector width, kLanes.
//
// Each lane of a vector is one query row. So scores are [key][row] and outputs [column][row], the
// softmax never reduces across lanes, and K and V are used as they lie, one broadcast at a time:
//
//   scores[key]    = sum over columns of K[key][column] * queries[column]
//   output[column] = sum over keys    of V[key][column] * weights[key]
//
// A row's bits do not depend on the rows beside it: tiles start at multiples of their size, every
// sum runs in order, and a key that the row does not see adds an exact zero or is skipped.

// clang-format off: each needs those before it.
#include "attention/cpu/vectors.inc"
#include "attention/cpu/rows.inc"
#include "attention/cpu/tile.inc"
#include "attention/cpu/panel.inc"
#include "attention/cpu/scores.inc"
// clang-format on

template <int kWidth>
inline void add_tile(const Problem& problem, const RowFormats& formats, const KvTile& tile,
                     Panel& panel) {
  constexpr int kHeight = kWidth == 1 ? kKeyStep : 4;  // 8 sums hide the latency of an FMA.
  const int head_dim = formats.head_dim;
  const int value_dim = formats.value_dim;
  const KeyRange span = span_of(panel.seen_by_any);
  const int keys = span.end - span.begin;
  Floats scores[kTileKeys * kWidth] = {};
  for (int key = 0; key < keys; key += kHeight) {
    multiply_add<kHeight, kWidth>(&tile.keys[(span.begin + key) * head_dim], head_dim, 1,
                                  panel.queries, head_dim, &scores[key * kWidth]);
  }
  weigh_keys(problem, value_dim, tile.first, span, panel, scores);
  for (int column = 0; column < value_dim; column += kHeight) {
    multiply_add<kHeight, kWidth>(&tile.values[(span.begin * value_dim) + column], 1, value_dim,
                                  scores, keys, &panel.output[column * kWidth]);
  }
}

/// Covers the keys of every row. Listed positions come in any order.
inline KeyRange keys_of_any(std::span<const Panel> panels) {
  KeyRange any{kMaxKvLen, 0};
  for (const Panel& panel : panels) {
    for (const Row& row : std::span(panel.rows, panel.row_count)) {
      any = {std::min(any.begin, row.keys.begin), std::max(any.end, row.keys.end)};
    }
  }
  return any;
}

struct Scratch {
  Panel panels[kTaskRows / kPanelRows];
  KvTile tile;
};

inline u32 attend(const Problem& problem, const Task& task) {
  constexpr decltype(&add_tile<1>) kAddTile[kPanelVectors] = {add_tile<1>, add_tile<2>,
                                                              add_tile<3>};
  // Too large for the stack of a caller's thread.
  thread_local const auto scratch = std::make_unique<Scratch>();
  const std::span<Panel> panels(scratch->panels, ceil_div(task.rows, kPanelRows));
  KvTile& tile = scratch->tile;
  for (int p = 0; p < std::ssize(panels); ++p)
    start_panel(problem, task, p * kPanelRows, panels[p]);

  u32 faults = 0;
  const KeyRange keys = keys_of_any(panels);
  for (tile.first = keys.begin / kTileKeys * kTileKeys; tile.first < keys.end;
       tile.first += kTileKeys) {
    KeySet wanted = 0;
    for (Panel& panel : panels) {
      look_at_tile(problem, task, tile.first, panel);
      wanted |= panel.seen_by_any;
    }
    if (wanted == 0) continue;
    faults |= load_tile(problem, task, wanted, tile);
    for (Panel& panel : panels) {
      if (panel.seen_by_any != 0) kAddTile[panel.vectors - 1](problem, task.formats, tile, panel);
    }
  }
  for (const Panel& panel : panels) {
    for (int r = 0; r < panel.row_count; ++r) store_row(problem, task, panel, r);
  }
  return faults;
}
