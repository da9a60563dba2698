#include "indexer/cpu.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "core/float_formats.h"
#include "core/host_memory.h"
#include "core/threads.h"

namespace pagewarp::indexer {
namespace {

constexpr int kTaskKeys = 2048;
constexpr int kSlabHeads = 32;
constexpr int kScaleBlock = 32;

using Channels = std::array<float, kChannels>;

/// The queries of 32 heads of a row, with heads innermost so that their sums vectorise.
struct Slab {
  std::array<std::array<float, kSlabHeads>, kChannels> q;
  std::array<float, kSlabHeads> weights;
};

struct Key {
  Channels channels{};
  float scale = 0;
};

Channels widen(bool fp4, const u8* data, u32 scales) {
  static constexpr std::array<float, 16> kValues = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                    -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
  Channels channels;
  if (!fp4) {
    widen_row(Element::kE4M3, data, kChannels, channels.data());
    return channels;
  }
  for (int first = 0; first < kChannels; first += kScaleBlock, scales >>= 8) {
    const int exponent = static_cast<int>(scales & 255);
    const float scale = exponent == 255 ? std::numeric_limits<float>::quiet_NaN()
                                        : std::ldexp(1.0F, exponent - 127);
    for (int i = first; i < first + kScaleBlock; ++i) {
      channels[i] = kValues[(data[i / 2] >> (4 * (i % 2))) & 15] * scale;
    }
  }
  return channels;
}

Slab read_slab(Form form, const Problem& problem, int row, int first_head) {
  Slab slab;
  for (int i = 0; i < kSlabHeads; ++i) {
    const int head = first_head + i;
    const u32 scales = form.fp4 ? *problem.q_scales.at(row, head) : 0;
    const Channels channels = widen(form.fp4, problem.q.at(row, head), scales);
    for (int channel = 0; channel < kChannels; ++channel) slab.q[channel][i] = channels[channel];
    slab.weights[i] = *problem.weights.at(row, head);
  }
  return slab;
}

Key decode_key(bool fp4, const u8* data, const void* scale) {
  u32 word = 0;
  std::memcpy(&word, scale, sizeof(word));
  return {widen(fp4, data, word), fp4 ? 1.0F : float_from_code<Element::kF32>(word)};
}

Key read_key(Form form, const Problem& problem, int group, int key) {
  if (form.ragged) {
    const RaggedKeys& keys = problem.ragged;
    return decode_key(form.fp4, keys.data + (key * keys.stride), keys.scales + key);
  }
  const Cache& cache = problem.paged.cache;
  const int id = *problem.paged.page_of(group, key);
  if (id < 0 || id >= cache.pages) {
    report(problem.status, kBadPageId);
    return {};
  }
  const int offset = key & (cache.page_size() - 1);
  return decode_key(form.fp4, cache.page(id) + cache.data_offset(offset),
                    cache.page(id) + cache.scale_offset(offset));
}

float sum_heads(const Slab& slab, const Channels& key) {
  std::array<float, kSlabHeads> dots{};
  for (int channel = 0; channel < kChannels; ++channel) {
    for (int i = 0; i < kSlabHeads; ++i) dots[i] += slab.q[channel][i] * key[channel];
  }
  float sum = 0;
  for (int i = 0; i < kSlabHeads; ++i) sum += slab.weights[i] * std::max(dots[i], 0.0F);
  return sum;
}

void store(const Problem& problem, int row, int column, float logit) {
  const i64 offset = i64{column} * element_bytes(problem.logits_type);
  narrow_row(problem.logits_type, &logit, 1,
             problem.logits + (row * problem.logits_stride) + offset);
}

void score_keys(Form form, const Problem& problem, int group, Span keys) {
  const Rows& rows = problem.rows;
  const int slabs = form.heads / kSlabHeads;
  std::vector<Slab> queries;
  std::array<Span, kMaxTokens> spans{};
  for (int token = 0; token < rows.tokens_of(group); ++token) {
    spans[token] = rows.bounded(rows.asked(group, token, kLoad));
    for (int head = 0; head < form.heads; head += kSlabHeads) {
      queries.push_back(read_slab(form, problem, (group * rows.tokens) + token, head));
    }
  }
  for (int column = keys.begin; column < keys.end; ++column) {
    const Key key = read_key(form, problem, group, column);
    for (int token = 0; token < rows.tokens_of(group); ++token) {
      if (!spans[token].has(column)) continue;
      float sum = 0;
      for (int i = 0; i < slabs; ++i) sum += sum_heads(queries[(token * slabs) + i], key.channels);
      store(problem, (group * rows.tokens) + token, column, sum * key.scale);
    }
  }
}

void finish_row(Form form, const Problem& problem, int row) {
  const Rows& rows = problem.rows;
  const Span asked = rows.asked(row / rows.tokens, row % rows.tokens, kLoad);
  const Span span = rows.bounded(asked);
  if (rows.is_cut(asked)) report(problem.status, kBadKvLength);
  if (problem.notes.lengths != nullptr) {
    problem.notes.origins[row] = form.ragged ? span.begin : row / rows.tokens;
    problem.notes.lengths[row] = span.end - span.begin;
  }
  if (!problem.fill) return;
  for (int column = 0; column < problem.columns; ++column) {
    if (!span.has(column)) store(problem, row, column, -std::numeric_limits<float>::infinity());
  }
}

}  // namespace

void run_on_cpu(Form form, const Problem& problem) {
  struct Task {
    int group;
    Span keys;
  };
  std::vector<Task> tasks;
  for (int group = 0; group < problem.rows.groups; ++group) {
    const Span keys = problem.rows.of_group(group, kLoad);
    for (int key = keys.begin; key < keys.end; key += kTaskKeys) {
      tasks.push_back({group, {key, std::min(key + kTaskKeys, keys.end)}});
    }
  }
  parallel_for(std::ssize(tasks),
               [&](std::int64_t i) { score_keys(form, problem, tasks[i].group, tasks[i].keys); });
  parallel_for(problem.rows.count,
               [&](std::int64_t row) { finish_row(form, problem, static_cast<int>(row)); });
}

void run_on_cpu(const ScheduleProblem& problem) {
  const Rows& rows = problem.rows;
  std::vector<i64> starts{0};
  for (int group = 0; group < rows.groups; ++group) {
    starts.push_back(starts.back() + rows.cost(group, kLoad));
  }
  for (int boundary = 0; boundary <= problem.shares; ++boundary) {
    const i64 target = problem.target(boundary, starts.back());
    const int group =
        static_cast<int>(std::ranges::upper_bound(starts, target) - starts.begin()) - 1;
    problem.boundaries[boundary] =
        problem.advance(group, rows.groups, target - starts[group], kLoad);
  }
}

}  // namespace pagewarp::indexer
