// How a row is shared out among threads. It never depends on the number of rows, so neither do the
// bits of a row's result.
#pragma once

#include "device/span.h"
#include "device/types.h"
#include "layers/kernels/problem.h"

namespace pagewarp::layers {

/// A row is cut into chunks of `lanes * steps` spans. Lane i takes spans i, i + lanes, and so on.
/// Chunks go to `parts` different teams if they are independent, and else to one team in `turns`.
struct Shape {
  static constexpr int kMaxLanes = 1024;
  /// On an H100, larger blocks leave SMs idle at 16 rows, and smaller ones start too slowly.
  static constexpr int kSmallBlock = 128;
  /// A float from each warp, for each of the mean, the variance and the largest magnitude.
  static constexpr int kReductionBytes = 4 * kMaxLanes / 32;
  static constexpr int kStagingOffset = 3 * kReductionBytes;
  static constexpr int kMostStagedSpans = 2048;  ///< A little over 64 KiB of shared memory.

  int lanes;  ///< Of a team: a power of two up to 32, or the whole block.
  int steps;
  int parts;
  int turns;
  /// Whether x and the residual come through shared memory, which is 2% faster on an H100.
  bool staged;

  [[nodiscard]] constexpr int threads() const { return lanes > 32 ? lanes : kSmallBlock; }
  [[nodiscard]] constexpr int teams() const { return threads() / lanes; }
  [[nodiscard]] constexpr int chunk_columns() const { return lanes * steps * kSpanColumns; }
  [[nodiscard]] constexpr int blocks_for(int rows) const { return ceil_div(rows, teams()) * parts; }

  [[nodiscard]] constexpr int shared_bytes() const {
    return kStagingOffset + (staged ? 2 * 16 * steps * threads() : 0);
  }
};

constexpr Shape shape_of(const Config& config) {
  constexpr int kLeastWords = 8;  // In flight for each thread, to keep memory busy.
  constexpr int kMostWords = 40;  // In the registers of each.
  constexpr int kUsualLanes = 256;
  // A run takes a register at least.
  const auto span_words = [&](Element type) {
    return greater(kSpanColumns * element_bytes(type) / 4, kSpanColumns / config.lane_run());
  };
  const int inputs = config.has_second() ? 2 : 1;
  const int input_words = inputs * kSpanColumns * element_bytes(config.type) / 4;
  const int held_words = greater(inputs * span_words(config.type), kSpanColumns) +
                         (config.weights * span_words(config.weight_type));
  const bool whole_rows = config.is_norm() || config.scaling == Scaling::kRow;
  const int most_steps = clamp(kMostWords / held_words, 1, 4);
  const int least_steps = lesser(ceil_div(kLeastWords, input_words), most_steps);

  const int spans = ceil_div(config.width, kSpanColumns);
  const int chunks = ceil_div(
      spans, whole_rows ? Shape::kMaxLanes * most_steps : Shape::kSmallBlock * least_steps);
  const int chunk_spans = ceil_div(spans, chunks);
  const int steps =
      clamp(ceil_div(chunk_spans, kUsualLanes), least_steps, whole_rows ? most_steps : least_steps);
  const int needed = ceil_div(chunk_spans, steps);
  int lanes = config.scaling == Scaling::kGroup ? kGroupColumns / kSpanColumns : 1;
  while (lanes < lesser(needed, 32)) lanes *= 2;
  if (needed > 32) lanes = round_up(needed, 32);
  const int used = ceil_div(spans, lanes * steps);
  const bool staged = config.residual && config.run == kSpanColumns &&
                      element_bytes(config.type) == 2 && spans <= Shape::kMostStagedSpans;
  return {lanes, steps, whole_rows ? 1 : used, whole_rows ? used : 1, staged};
}

}  // namespace pagewarp::layers
