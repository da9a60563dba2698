#include "layers/cpu.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <mutex>
#include <numbers>
#include <span>
#include <vector>

#include "core/float_formats.h"
#include "core/threads.h"
#include "kv_cache/cpu_quantise.h"
#include "layers/kernels/scales.h"

namespace pagewarp::layers {
namespace {

constexpr int kTaskElements = 1 << 15;

/// Of the values or of their squares, in chains that the compiler can keep in a vector.
template <bool kSquares>
float mean_of(std::span<const float> values) {
  constexpr std::size_t kChains = 8;
  std::array<double, kChains> chains{};
  const auto term = [](double value) { return kSquares ? value * value : value; };
  std::size_t at = 0;
  for (; at + kChains <= values.size(); at += kChains) {
    for (std::size_t i = 0; i < kChains; ++i) chains[i] += term(values[at + i]);
  }
  double sum = 0;
  for (const float value : values.subspan(at)) sum += term(value);
  for (const double chain : chains) sum += chain;
  return static_cast<float>(sum / static_cast<double>(values.size()));
}

float activate(Operation operation, float x) {
  if (operation == Operation::kGelu) return 0.5F * x * std::erfc(-x / std::numbers::sqrt2_v<float>);
  const float z =
      operation == Operation::kSilu ? x : 2 * 0.797884561F * x * (1 + (0.044715F * x * x));
  return x / (1 + std::exp(-z));
}

float scale_for(const Config& config, const Problem& problem, float magnitude) {
  const float scale = kv_cache::fitting_scale(magnitude, largest_of(config.format));
  return kv_cache::rounded_scale(scale, problem.power_of_two);
}

/// One row at a time, as floats.
class Row {
 public:
  Row(const Config& config, const Problem& problem)
      : config_(config), problem_(problem), values_(config.width), others_(config.width) {}

  /// Also updates the residual.
  std::span<const float> compute(int row) {
    token_ = problem_.heads.quotient(row);
    head_ = row - (token_ * problem_.heads.value);
    widen_row(config_.type, of(problem_.x), config_.width, values_.data());
    if (config_.residual) {
      combine(config_.type, problem_.second, [](float x, float residual) { return x + residual; });
      narrow_row(config_.type, values_.data(), config_.width, of(problem_.second));
    } else if (config_.is_gate()) {
      combine(config_.type, problem_.second,
              [this](float x, float up) { return activate(config_.operation, x) * up; });
    }
    if (config_.is_norm()) normalise();
    return values_;
  }

  void store() {
    u8* out = of(problem_.out);
    if (config_.format == Format::kPlain) {
      narrow_row(config_.type, values_.data(), config_.width, out);
      return;
    }
    divide_by_scales();
    if (config_.format == Format::kInt8) {
      std::ranges::transform(values_, out, [](float value) {
        return static_cast<u8>(std::bit_cast<u32>(with_int8_in_low_byte(value)));
      });
    } else {
      const Element type = config_.format == Format::kE4M3 ? Element::kE4M3 : Element::kE5M2;
      narrow_row(type, values_.data(), config_.width, out);
    }
  }

 private:
  [[nodiscard]] u8* of(const attn::HeadRows& rows) const { return rows.row(token_, head_); }

  template <class Function>
  void combine(Element type, const attn::HeadRows& rows, Function function) {
    widen_row(type, of(rows), config_.width, others_.data());
    std::ranges::transform(values_, others_, values_.begin(), function);
  }

  void normalise() {
    if (config_.operation == Operation::kLayerNorm) {
      const float mean = mean_of<false>(values_);
      for (float& value : values_) value -= mean;
    }
    const float factor = 1 / std::sqrt(mean_of<true>(values_) + problem_.eps);
    for (float& value : values_) value *= factor;
    if (config_.weights > 0) {
      combine(config_.weight_type, problem_.weight,
              [offset = problem_.weight_offset](float x, float w) { return x * (w + offset); });
    }
    if (config_.weights > 1) {
      combine(config_.weight_type, problem_.bias, [](float x, float bias) { return x + bias; });
    }
  }

  void divide_by_scales() {
    const int columns = config_.scaling == Scaling::kGroup ? kGroupColumns : config_.width;
    for (int first = 0; first < config_.width; first += columns) {
      const auto group =
          std::span(values_).subspan(first, std::min(columns, config_.width - first));
      float scale = problem_.scale;
      if (problem_.scales.data != nullptr) {
        auto* entry = reinterpret_cast<float*>(of(problem_.scales) +
                                               (first / columns * problem_.group_stride));
        if (config_.scaling == Scaling::kRow || config_.scaling == Scaling::kGroup) {
          *entry = scale_for(config_, problem_, kv_cache::largest_finite_magnitude(group));
        }
        scale *= *entry;
      }
      for (float& value : group) value /= scale;
    }
  }

  const Config& config_;
  const Problem& problem_;
  std::vector<float> values_;
  std::vector<float> others_;
  int token_ = 0;
  int head_ = 0;
};

/// Calls `visit(Row&, index)` for each row, in parallel.
template <class Visit>
void for_each_row(const Config& config, const Problem& problem, Visit visit) {
  parallel_runs(problem.rows, ceil_div(kTaskElements, config.width), [&](int first, int end) {
    Row row(config, problem);
    for (int i = first; i < end; ++i) visit(row, i);
  });
}

void compute_tensor_scale(const Config& config, const Problem& problem) {
  std::mutex mutex;
  float largest = 0;
  for_each_row(config, problem, [&](Row& row, int index) {
    const float magnitude = kv_cache::largest_finite_magnitude(row.compute(index));
    const std::scoped_lock lock(mutex);
    largest = std::max(largest, magnitude);
  });
  *reinterpret_cast<float*>(problem.scales.data) = scale_for(config, problem, largest);
}

}  // namespace

void run_on_cpu(const Config& config, const Problem& problem) {
  if (config.scaling == Scaling::kTensor) compute_tensor_scale(config, problem);
  for_each_row(config, problem, [](Row& row, int index) {
    row.compute(index);
    row.store();
  });
}

}  // namespace pagewarp::layers
