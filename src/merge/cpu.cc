#include "merge/cpu.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "core/float_formats.h"
#include "core/host_memory.h"
#include "core/threads.h"

namespace pagewarp::merge {
namespace {

constexpr int kTaskRows = 256;
constexpr float kEmpty = -std::numeric_limits<float>::infinity();

void merge_row(const Config& config, const Problem& problem, int token, int head) {
  if (config.partial && !problem.coverage.has(config.states - 1, token, kLoad)) return;
  std::array<float, kMaxStates> lses{};
  float top = kEmpty;
  for (int i = 0; i < config.states; ++i) {
    const auto* lse = reinterpret_cast<const float*>(problem.states[i].lse.row(token, head));
    lses[i] = !config.partial || problem.coverage.has(i, token, kLoad) ? *lse : kEmpty;
    top = std::max(top, lses[i]);
  }
  const float to_natural = problem.lse_base2 ? std::numbers::ln2_v<float> : 1.0F;
  const auto weight_of = [&](float lse) { return std::exp((lse - top) * to_natural); };
  float sum = 0;
  for (int i = 0; i < config.states; ++i) sum += lses[i] == kEmpty ? 0 : weight_of(lses[i]);
  const float divisor = sum * problem.out_scale.of(0, token, head, kLoad);

  std::array<float, kMaxDim> sums;
  std::array<float, kMaxDim> values;
  std::fill_n(sums.begin(), config.dim, 0.0F);
  for (int i = 0; i < config.states; ++i) {
    if (lses[i] == kEmpty) continue;
    const float weight = weight_of(lses[i]) / divisor;
    widen_row(config.type, problem.states[i].out.row(token, head), config.dim, values.data());
    for (int j = 0; j < config.dim; ++j) sums[j] += weight * values[j];
  }
  narrow_row(config.out_type, sums.data(), config.dim, problem.merged.out.row(token, head));
  if (problem.merged.lse.data != nullptr) {
    *reinterpret_cast<float*>(problem.merged.lse.row(token, head)) =
        top + (std::log(sum) / to_natural);
  }
}

}  // namespace

void run_on_cpu(const Config& config, const Problem& problem) {
  if (config.partial && !problem.coverage.is_scheduled(kLoad)) {
    problem.coverage.tags->refused = problem.coverage.plan_tag;
    return;
  }
  parallel_runs(problem.rows, kTaskRows, [&](int first, int end) {
    for (int row = first; row < end; ++row) {
      merge_row(config, problem, row / problem.heads.value, row % problem.heads.value);
    }
  });
}

}  // namespace pagewarp::merge
