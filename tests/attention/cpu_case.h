// One request with one KV head for the CPU routine, and what float64 makes of it.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <random>
#include <vector>

#include "attention/cpu/task.h"
#include "core/float_formats.h"

namespace pagewarp::attn::cpu {

using Attend = u32 (*)(const Problem&, const Task&);

/// Adjacent rows of one type, which start as normal random numbers.
class Matrix {
 public:
  Matrix(Element type, int rows, int columns, unsigned seed)
      : type_(type), columns_(columns), bytes_(rows * row_bytes()) {
    std::mt19937 random(seed);
    std::normal_distribution<float> normal;
    std::vector<float> values(rows * columns);
    for (float& value : values) value = normal(random);
    narrow_row(type, values.data(), rows * columns, bytes_.data());
  }

  [[nodiscard]] i64 row_bytes() const { return i64{columns_} * element_bytes(type_); }
  [[nodiscard]] const std::vector<u8>& bytes() const { return bytes_; }
  u8* data() { return bytes_.data(); }

  [[nodiscard]] std::vector<double> row(int index) const {
    std::vector<float> values(columns_);
    widen_row(type_, &bytes_[index * row_bytes()], columns_, values.data());
    return {values.begin(), values.end()};
  }

  void fill_row(int index, float value) {
    narrow_row(type_, std::vector(columns_, value).data(), columns_, &bytes_[index * row_bytes()]);
  }

 private:
  Element type_;
  int columns_;
  std::vector<u8> bytes_;
};

struct ExactRow {
  std::vector<double> out;
  double lse;
};

/// Causal, with pages of one slot in order. Tests change `problem` and the data before they run it.
struct Case {
  Case(RowFormats row_formats, int query_len, int kv_len, int heads)
      : formats(row_formats),
        queries(query_len),
        keys(kv_len),
        group(heads),
        q(formats.q, queries * group, formats.head_dim, 1),
        k(formats.kv, keys, formats.head_dim, 2),
        v(formats.kv, keys, formats.value_dim, 3),
        out(formats.out, queries * group, formats.value_dim, 4),
        lse(Element::kF32, queries * group, 1, 5),
        pages(keys) {
    std::iota(pages.begin(), pages.end(), 0);
    const auto by_head = [&](Matrix& rows) {
      return HeadRows{rows.data(), group * rows.row_bytes(), rows.row_bytes()};
    };
    problem = {.q = by_head(q),
               .out = by_head(out),
               .lse = by_head(lse),
               .k = {k.data(), k.row_bytes(), 0, 0},
               .v = {v.data(), v.row_bytes(), 0, 0},
               .query_tokens = queries,
               .cache_pages = keys,
               .page_slots = 1,
               .kv_heads = 1,
               .group = Divisor::of(group),
               .scale = 0.25F,
               .visibility = {.causal = true},
               .q_scale = {.value = 1},
               .k_scale = {.value = 1},
               .v_scale = {.value = 1},
               .out_scale = {.value = 1}};
  }
  Case(const Case&) = delete;
  Case& operator=(const Case&) = delete;

  /// The queries [first, end), with the keys that exist by then.
  [[nodiscard]] Request chunk(int first, int end) const {
    return {pages.data(), 0, keys - queries + end, first, end - first};
  }

  /// Returns faults.
  u32 run(Attend attend, const Request& request) {
    const int rows = request.query_len * group;
    u32 faults = 0;
    for (int row = 0; row < rows; row += kTaskRows) {
      faults |= attend(problem, {formats, request, 0, 0, row, lesser(kTaskRows, rows - row)});
    }
    return faults;
  }

  u32 run(Attend attend) { return run(attend, chunk(0, queries)); }

  [[nodiscard]] bool has(Feature feature) const { return (problem.features & feature) != 0; }

  [[nodiscard]] int position_of(int token) const {
    const int* listed = problem.positions.queries;
    return listed == nullptr ? token + keys - queries : listed[token];
  }

  [[nodiscard]] bool sees(int token, int key) const {
    const int position = position_of(token);
    return (key <= position || !problem.visibility.causal) &&
           key >= position - problem.visibility.window_left &&
           (problem.masks.bits(problem.features, chunk(0, queries), 0, token, key, kLoad) & 1) != 0;
  }

  [[nodiscard]] std::vector<double> rotated(std::vector<double> row, int position) const {
    const int half = formats.head_dim / 2;
    for (int i = 0; has(kRope) && i < half; ++i) {
      const double angle = 0x1p-31 * std::numbers::pi * position * problem.rope.turns[i];
      const double low = row[i];
      row[i] = (low * std::cos(angle)) - (row[half + i] * std::sin(angle));
      row[half + i] = (row[half + i] * std::cos(angle)) + (low * std::sin(angle));
    }
    return row;
  }

  [[nodiscard]] double exact_score(int token, int head, int key) const {
    const std::vector<double> query = rotated(q.row((token * group) + head), position_of(token));
    double score =
        std::inner_product(query.begin(), query.end(), rotated(k.row(key), key).begin(), 0.0) *
        problem.scale * problem.q_scale.of(0, token, head, kLoad) *
        problem.k_scale.of(key, 0, 0, kLoad);
    if (has(kSoftCap)) score = problem.soft_cap * std::tanh(score / problem.soft_cap);
    return has(kAlibi) ? score + (double{problem.alibi_slopes[head]} * (key - position_of(token)))
                       : score;
  }

  [[nodiscard]] ExactRow exact_row(int token, int head) const {
    constexpr double kHidden = -std::numeric_limits<double>::infinity();
    std::vector<double> scores(keys);
    for (int j = 0; j < keys; ++j)
      scores[j] = sees(token, j) ? exact_score(token, head, j) : kHidden;
    scores.push_back(problem.sinks == nullptr ? kHidden : problem.sinks[head]);

    const double top = std::ranges::max(scores);
    ExactRow exact{std::vector<double>(formats.value_dim), top};
    if (top == kHidden) return exact;
    double sum = 0;
    for (const double score : scores) sum += std::exp(score - top);
    exact.lse += std::log(sum);
    for (int j = 0; j < keys; ++j) {
      if (scores[j] == kHidden) continue;
      const double weight = std::exp(scores[j] - top) / sum * problem.v_scale.of(j, 0, 0, kLoad) /
                            problem.out_scale.of(0, token, head, kLoad);
      const std::vector<double> value = v.row(j);
      for (int d = 0; d < formats.value_dim; ++d) exact.out[d] += weight * value[d];
    }
    return exact;
  }

  RowFormats formats;
  int queries, keys, group;
  Matrix q, k, v, out, lse;
  std::vector<int> pages;
  Problem problem;
};

}  // namespace pagewarp::attn::cpu
