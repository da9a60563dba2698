#include "moe/cpu.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "core/float_formats.h"
#include "core/host_memory.h"
#include "core/threads.h"
#include "kv_cache/cpu_quantise.h"
#include "kv_cache/kernels/problem.h"

namespace pagewarp::moe {
namespace {

/// Writes the tiles, and returns each expert's first row.
std::vector<int> place_experts(const Scatter& scatter, std::span<const int> counts) {
  std::vector<int> first_rows;
  int row = 0;
  std::fill_n(scatter.tile_counts, 2, 0);
  for (int expert = 0; expert < scatter.picks.experts; ++expert) {
    for (int product = 0; product < 2; ++product) {
      const int size = scatter.tile_tokens[product];
      for (int first = 0; first < counts[expert]; first += size) {
        scatter.tiles[product][scatter.tile_counts[product]++] = {
            expert, row + first, lesser(counts[expert] - first, size), 0};
      }
    }
    first_rows.push_back(row);
    row += counts[expert];
  }
  return first_rows;
}

void place_pairs(const Scatter& scatter) {
  std::vector<int> experts(scatter.pairs());
  std::vector<int> counts(scatter.picks.experts);
  for (int pair = 0; pair < scatter.pairs(); ++pair) {
    experts[pair] = scatter.picks.expert(scatter.picks.id(pair, kLoad), kLoad);
    if (experts[pair] >= 0) ++counts[experts[pair]];
    if (experts[pair] == kBadId) report(scatter.status, kBadIdStatus);
  }
  std::vector<int> next_rows = place_experts(scatter, counts);
  std::ranges::transform(experts, scatter.pair_rows,
                         [&](int expert) { return expert < 0 ? kSkipped : next_rows[expert]++; });
}

/// Returns the scale of each block.
std::vector<float> quantise(Element type, const u8* row, std::span<u8> codes) {
  const auto width = static_cast<int>(codes.size());
  std::vector<float> values(width);
  std::vector<float> scales;
  widen_row(type, row, width, values.data());
  for (int first = 0; first < width; first += gemm::kScaleBlock) {
    const auto block = std::span(values).subspan(first, lesser(gemm::kScaleBlock, width - first));
    scales.push_back(kv_cache::fitting_scale(kv_cache::largest_finite_magnitude(block),
                                             kLargestFinite<Element::kE4M3>));
    kv_cache::store_scaled(Element::kE4M3, block, scales.back(), &codes[first]);
  }
  return scales;
}

void copy_token(const Config& config, const Scatter& scatter, i64 token) {
  std::span<const u8> source(scatter.x + (token * scatter.x_stride),
                             std::size_t{2} * scatter.width);
  std::vector<u8> codes;
  std::vector<float> scales;
  if (config.step == Step::kQuantisedScatter) {
    codes.resize(scatter.width);
    scales = quantise(config.type, source.data(), codes);
    source = codes;
  }
  for (int pick = 0; pick < scatter.token_picks; ++pick) {
    const int row = scatter.pair_rows[(token * scatter.token_picks) + pick];
    if (row < 0) continue;
    std::ranges::copy(source, scatter.rows + (row * source.size()));
    for (std::size_t block = 0; block < scales.size(); ++block) {
      scatter.scales[(block * scatter.pairs()) + row] = scales[block];
    }
  }
}

}  // namespace

void run_on_cpu(const Config& config, const Scatter& scatter) {
  place_pairs(scatter);
  parallel_for(scatter.tokens, [&](i64 token) { copy_token(config, scatter, token); });
}

void run_on_cpu(const Config& config, const Combine& combine) {
  parallel_for(combine.tokens, [&](i64 token) {
    std::vector<float> sums(combine.width);
    std::vector<float> values(combine.width);
    for (int pick = 0; pick < combine.token_picks; ++pick) {
      const i64 pair = (token * combine.token_picks) + pick;
      const i64 row = combine.pair_rows[pair];
      if (row < 0) continue;
      widen_row(config.type, combine.rows + (row * 2 * combine.width), combine.width,
                values.data());
      for (int i = 0; i < combine.width; ++i) sums[i] += combine.weights[pair] * values[i];
    }
    narrow_row(config.type, sums.data(), combine.width, combine.out + (token * combine.out_stride));
  });
}

}  // namespace pagewarp::moe
