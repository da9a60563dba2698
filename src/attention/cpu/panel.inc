// The query rows that are computed together: how they start, what they see, and how they end.

constexpr int kPanelVectors = 3;  // A block of 4 x 3 sums and its operands fill 16 registers.
constexpr int kPanelRows = kPanelVectors * kLanes;
static_assert(kTaskRows % kPanelRows == 0);

struct Row {
  int token;  ///< In the request.
  int head;
  int position;
  KeyRange keys;  ///< What the causal test and the window leave.
};

/// Each lane is a row, and unused lanes see no key. `queries` and `output` are [column][vectors].
struct Panel {
  int row_count;
  int vectors;
  Row rows[kPanelRows];

  // Of the current tile.
  KeySet seen_by_any;
  KeySet seen_by_all;
  Bits seen[kTileKeys / 32][kPanelVectors];

  Floats slope[kPanelVectors];
  /// The key nearest to the row's position. ALiBi is measured from it, and the rest added at the
  /// end, so that a query far from its keys keeps the low bits of its scores.
  Ints nearest_key[kPanelVectors];

  Floats max_score[kPanelVectors];  ///< Before `softmax_scale`.
  Floats weight_sum[kPanelVectors];
  Floats queries[kMaxHeadDim * kPanelVectors];
  Floats output[kMaxHeadDim * kPanelVectors];
};

/// The part of the scale that is left to the softmax. There it follows the subtraction of the
/// maximum, so no product overflows. A cap or a bias needs it earlier.
inline float softmax_scale(const Problem& problem) {
  return (problem.features & (kSoftCap | kAlibi)) != 0 ? 1.0F : problem.scale;
}

inline float slope_of(const Problem& problem, int head) {
  if ((problem.features & kAlibi) == 0) return 0;
  if (problem.alibi_slopes != nullptr) return problem.alibi_slopes[head];
  return std::exp2(alibi_exponent(head, problem.kv_heads * problem.group.value));
}

inline Row unpack_row(const Problem& problem, const Task& task, int packed) {
  const int token = problem.group.quotient(packed);
  const int position =
      problem.positions_of(task.request, task.request_index, kLoad).of(token, kLoad);
  return {.token = token,
          .head = packed + ((task.kv_head - token) * problem.group.value),
          .position = position,
          .keys = problem.visibility.keys_at(position, task.request.kv_len)};
}

/// Takes the task's rows from `first_row` on, which counts from the task's first.
inline void start_panel(const Problem& problem, const Task& task, int first_row, Panel& panel) {
  const int head_dim = task.formats.head_dim;
  panel.row_count = std::min(kPanelRows, task.rows - first_row);
  const int vectors = panel.vectors = ceil_div(panel.row_count, kLanes);
  for (int n = 0; n < vectors; ++n) {
    panel.seen[0][n] = panel.seen[1][n] = Bits{};
    panel.nearest_key[n] = Ints{};
    panel.slope[n] = panel.weight_sum[n] = Floats{};
    panel.max_score[n] = splat(-kInfinity);
  }
  for (int i = 0; i < head_dim * vectors; ++i) panel.queries[i] = Floats{};
  for (int i = 0; i < task.formats.value_dim * vectors; ++i) panel.output[i] = Floats{};

  for (int r = 0; r < panel.row_count; ++r) {
    const Row& row = panel.rows[r] = unpack_row(problem, task, task.first_row + first_row + r);
    const int n = r / kLanes;
    const int lane = r % kLanes;
    panel.slope[n][lane] = slope_of(problem, row.head);
    panel.nearest_key[n][lane] = clamp(row.position, 0, task.request.kv_len - 1);
    const int token = task.request.query_start + row.token;
    float query[kMaxHeadDim];
    read_row(task.formats.q, problem.q.row(token, row.head), head_dim,
             problem.q_scale.of(0, token, row.head, kLoad), query);
    if ((problem.features & kRope) != 0) rotate_row(problem.rope, row.position, head_dim, query);
    for (int d = 0; d < head_dim; ++d) panel.queries[(d * vectors) + n][lane] = query[d];
  }
}

/// Which of the 32 keys from `first` on the row sees.
inline u32 visible_bits(const Problem& problem, const Task& task, const Row& row, int first) {
  const u32 in_range = low_bits(row.keys.end - first) & ~low_bits(row.keys.begin - first);
  if (in_range == 0 || (problem.features & kAnyMask) == 0) return in_range;
  return in_range & problem.masks.bits(problem.features, task.request, task.request_index,
                                       row.token, first, kLoad);
}

/// Notes what each row sees of the tile that starts at key `first`.
inline void look_at_tile(const Problem& problem, const Task& task, int first, Panel& panel) {
  panel.seen_by_any = 0;
  panel.seen_by_all = ~KeySet{0};
  u32 low = 0;
  u32 high = 0;
  for (int r = 0; r < panel.row_count; ++r) {
    if (r == 0 || panel.rows[r].token != panel.rows[r - 1].token) {
      low = visible_bits(problem, task, panel.rows[r], first);
      high = visible_bits(problem, task, panel.rows[r], first + 32);
      panel.seen_by_any |= (KeySet{high} << 32) | low;
      panel.seen_by_all &= (KeySet{high} << 32) | low;
    }
    panel.seen[0][r / kLanes][r % kLanes] = low;
    panel.seen[1][r / kLanes][r % kLanes] = high;
  }
}

/// A row's sum of exp(score) is `sum` * exp(`top`), and exp(`sink`) more.
struct Denominator {
  double top;
  double sum;
  double sink;

  [[nodiscard]] double inverse() const {
    return 1 / (sink == -kInfinity ? sum : sum + std::exp(sink - top));
  }

  [[nodiscard]] double log() const {
    if (sum == 0) return sink;
    const double of_keys = top + std::log(sum);
    if (sink == -kInfinity) return of_keys;
    return std::max(of_keys, sink) + std::log1p(std::exp(-std::abs(of_keys - sink)));
  }
};

inline void store_row(const Problem& problem, const Task& task, const Panel& panel, int r) {
  const Row& row = panel.rows[r];
  const int n = r / kLanes;
  const int lane = r % kLanes;
  const double bias = double{panel.slope[n][lane]} * (panel.nearest_key[n][lane] - row.position);
  const Denominator denominator{
      .top = (double{panel.max_score[n][lane]} * softmax_scale(problem)) + bias,
      .sum = panel.weight_sum[n][lane],
      .sink = problem.sinks == nullptr ? -kInfinity : problem.sinks[row.head]};

  const int token = task.request.query_start + row.token;
  const int value_dim = task.formats.value_dim;
  float out[kMaxHeadDim];
  if (denominator.sum == 0) {
    std::fill_n(out, value_dim, 0.0F);
  } else {
    const auto factor =
        static_cast<float>(denominator.inverse() / problem.out_scale.of(0, token, row.head, kLoad));
    for (int d = 0; d < value_dim; ++d)
      out[d] = panel.output[(d * panel.vectors) + n][lane] * factor;
  }
  narrow_row(task.formats.out, out, value_dim, problem.out.row(token, row.head));
  if (problem.lse.data == nullptr) return;
  *reinterpret_cast<float*>(problem.lse.row(token, row.head)) =
      static_cast<float>(denominator.log() * (problem.lse_base2 ? std::numbers::log2e : 1.0));
}
