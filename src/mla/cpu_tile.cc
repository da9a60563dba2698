#include "mla/cpu_tile.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <vector>

#include "attention/kernels/work.h"
#include "core/float_formats.h"
#include "core/host_memory.h"

namespace pagewarp::mla {
namespace {

constexpr float kNothing = -std::numeric_limits<float>::infinity();

/// The rotary channels are zeros if there are none.
using Channels = std::array<float, kLatentDim + kRopeDim>;

void multiply(float* values, int count, float factor) {
  for (int i = 0; i < count; ++i) values[i] *= factor;
}

/// Separate sums let the compiler use vectors without reordering anything.
float dot(const Channels& a, const Channels& b) {
  constexpr std::size_t kLanes = 16;
  std::array<float, kLanes> sums{};
  for (std::size_t first = 0; first < a.size(); first += kLanes) {
    for (std::size_t i = 0; i < kLanes; ++i) sums[i] += a[first + i] * b[first + i];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

/// A query, and its online softmax.
struct Row {
  int token;
  int head;
  int limit;  ///< It sees the keys before this.
  Channels query;
  std::array<float, kLatentDim> sums;
  float top = kNothing;
  double total = 0;

  /// Returns the weight of a new score, and adds it to the total.
  float weigh(float score) {
    if (score == kNothing) return 0;
    if (score > top) {
      const float shrink = std::exp(top - score);
      multiply(sums.data(), kLatentDim, shrink);
      total *= shrink;
      top = score;
    }
    const float weight = std::exp(score - top);
    total += weight;
    return weight;
  }

  void add_key(const Channels& key, float scale) {
    const float weight = weigh(dot(query, key) * scale);
    for (int i = 0; i < kLatentDim; ++i) sums[i] += weight * key[i];
  }
};

void start_row(const Run& run, const attn::Request& request, int index, Row& row) {
  const Problem& problem = run.problem;
  const int token = index / problem.heads.value;
  row.token = request.query_start + token;
  row.head = index % problem.heads.value;
  row.limit = request.kv_len - (problem.causal ? request.query_len - 1 - token : 0);
  widen_row(run.type, problem.q.row(row.token, row.head), kLatentDim, row.query.data());
  if (problem.q_rope.data != nullptr) {
    widen_row(run.type, problem.q_rope.row(row.token, row.head), kRopeDim, &row.query[kLatentDim]);
  }
}

void finish_row(const Run& run, Row& row) {
  const Problem& problem = run.problem;
  if (problem.sinks != nullptr) row.weigh(problem.sinks[row.head]);
  const auto total = static_cast<float>(row.total);
  multiply(row.sums.data(), kLatentDim, total == 0 ? 0 : 1 / total / problem.out_scale.get(kLoad));
  narrow_row(run.type, row.sums.data(), kLatentDim, problem.out.row(row.token, row.head));
  if (problem.lse.data != nullptr) {
    *reinterpret_cast<float*>(problem.lse.row(row.token, row.head)) =
        (row.top + std::log(total)) * (problem.lse_base2 ? std::numbers::log2e_v<float> : 1.0F);
  }
}

void read_key(const Run& run, int page, int slot, Channels& key) {
  const Cache& cache = run.problem.cache;
  widen_row(run.format.latent_type, cache.latent.row(page, slot), kLatentDim, key.data());
  if (cache.rope.data != nullptr) {
    widen_row(run.format.rope_type, cache.rope.row(page, slot), kRopeDim, &key[kLatentDim]);
  }
  if (!is_fp8(run.format.latent_type)) return;
  const auto* scales = reinterpret_cast<const float*>(cache.scales.row(page, slot));
  for (int first = 0; first < kLatentDim; first += kScaleGroup) {
    const float group_scale = run.format.group_scales ? scales[first / kScaleGroup] : 1;
    multiply(&key[first], kScaleGroup, group_scale * cache.latent_scale.get(kLoad));
  }
  multiply(&key[kLatentDim], kRopeDim, cache.rope_scale.get(kLoad));
}

/// Reads the tile's key number `index`, and returns whether it is visible.
bool fetch_key(const Run& run, const CpuTile& tile, int index, Channels& key, u32& faults) {
  const Problem& problem = run.problem;
  const int page_size = problem.cache.page_size.value;
  const int entry = tile.request.pages[tile.sparse ? index : index / page_size];
  if (entry < 0 || entry >= (tile.sparse ? problem.slots.limit : problem.cache.pages)) {
    if (!tile.sparse || entry != -1) faults |= attn::kBadPageId;
    key.fill(0);
    return !tile.sparse;
  }
  tile.sparse ? read_key(run, entry / page_size, entry % page_size, key)
              : read_key(run, entry, index % page_size, key);
  return true;
}

}  // namespace

u32 attend_tile(const Run& run, const CpuTile& tile) {
  const Problem& problem = run.problem;
  const int count =
      std::min((tile.request.query_len * problem.heads.value) - tile.first_row, kCpuTileRows);
  std::vector<Row> rows(count);
  for (int i = 0; i < count; ++i) start_row(run, tile.request, tile.first_row + i, rows[i]);

  const float scale = std::max(problem.scale * problem.q_scale.get(kLoad), attn::kLeastScale);
  u32 faults = 0;
  Channels key{};
  for (int index = 0; index < rows.back().limit; ++index) {
    if (!fetch_key(run, tile, index, key, faults)) continue;
    for (Row& row : rows) {
      if (index < row.limit) row.add_key(key, scale);
    }
  }
  for (Row& row : rows) finish_row(run, row);
  return faults;
}

}  // namespace pagewarp::mla
