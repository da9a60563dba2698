#include "gemm/choose_fastest.h"

#include <cmath>
#include <limits>

#include "gemm/choose.h"
#include "gemm/kernels/packed_layout.h"
#include "gemm/plain.h"

namespace pagewarp::gemm {
namespace {

// These fit an H100's times for the benchmark's products.
constexpr double kLaunchNs = 3000;
constexpr double kMemoryBytesPerNs = 3000;
constexpr double kSmBytesPerNs = 60;
constexpr double kSumKernelNs = 800;
// Of partial sums, written and read back: 128x4096x14336 in four splits takes 27.7 us with
// channels as rows, and 33.3 with tokens as rows.
constexpr double kSplitBytesPerNs = 2000;
constexpr double kTokenRowSplitBytesPerNs = 850;

constexpr double kClearGain = 0.9;   ///< The estimate is too rough to act on less.
constexpr int kMostSplitWaves = 4;   ///< The workspace holds few more.
constexpr i64 kMostTiles = 1 << 29;  ///< More than in any product that is run.

double bytes_per_weight(const Form& form) {
  if (is_plain(form.weights)) return operand_bytes(form.type);
  return RecordLayout::of(form).bytes() / double{kSlabChannels * kRecordDepth};
}

/// If grouped, it takes a quarter of the experts to be at each of four distances from the mean.
int token_tiles(const Form& form, const Sizes& sizes, int tile_tokens) {
  if (!form.grouped) return ceil_div(sizes.tokens, tile_tokens);
  const double mean = static_cast<double>(sizes.tokens) / sizes.experts;
  double tiles = 0;
  for (const double deviations : {-1.5, -0.5, 0.5, 1.5}) {
    tiles += std::ceil((mean + (deviations * std::sqrt(mean))) / tile_tokens);
  }
  return greater(static_cast<int>(tiles * sizes.experts / 4), 1);
}

/// Of one shape. Blocks run in waves, each as slow as its busiest SM or as its weights' loads.
class Estimate {
 public:
  Estimate(const Form& form, const Sizes& sizes, const DeviceLimits& limits, const Timed& tile)
      : sms_(limits.sms), slots_(limits.sms * tile.shape.blocks_per_sm), step_ns_(tile.step_ns) {
    const Shape& shape = tile.shape;
    const int step_depth = Config{form, shape}.step_depth();
    const i64 tiles = i64{token_tiles(form, sizes, shape.tile_tokens())} * shape.cluster *
                      ceil_div(sizes.channels, shape.tile_channels() * shape.cluster);
    tiles_ = static_cast<int>(lesser(tiles, kMostTiles));
    steps_ = ceil_div(sizes.depth, step_depth);
    // Tiles of the same weights share one read of them.
    const double weights = static_cast<double>(sizes.experts) * sizes.channels * step_depth;
    load_ns_ = weights * bytes_per_weight(form) / (tiles_ * kMemoryBytesPerNs);
    split_ns_ = static_cast<double>(split_bytes(sizes.tokens, sizes.channels)) *
                (shape.token_rows ? 1 / kTokenRowSplitBytesPerNs : 1 / kSplitBytesPerNs);
  }

  [[nodiscard]] double ns(int splits) const {
    const int steps = splits == 1 ? steps_ : ceil_div(steps_, splits);
    const int not_empty = splits == 1 ? 1 : ceil_div(steps_, steps);
    const int blocks = tiles_ * not_empty;
    const int full_waves = blocks / slots_;
    return fixed_ns(not_empty) +
           (steps * ((full_waves * step_ns(slots_)) + step_ns(blocks % slots_)));
  }

  /// If the SMs had equal shares. It is cheaper to find, and grows with the splits.
  [[nodiscard]] double even_ns(int splits) const {
    return fixed_ns(splits) + (greater(step_ns_ / sms_, load_ns_) * tiles_ * steps_);
  }

  /// No shape takes less.
  [[nodiscard]] double memory_ns() const { return kLaunchNs + (load_ns_ * tiles_ * steps_); }

  /// The splits that fill these waves.
  [[nodiscard]] int splits_in(int waves, int most) const {
    return 2 * tiles_ > waves * slots_ ? 1 : lesser(waves * slots_ / tiles_, most);
  }

 private:
  [[nodiscard]] double fixed_ns(int splits) const {
    return kLaunchNs + (splits > 1 ? kSumKernelNs + (splits * split_ns_) : 0);
  }

  /// Of a wave of so many blocks. An SM holds one or two.
  [[nodiscard]] double step_ns(int blocks) const {
    if (blocks == 0) return 0;
    return greater(blocks > sms_ ? 2 * step_ns_ : step_ns_, blocks * load_ns_);
  }

  int sms_;
  int slots_;  ///< The blocks of a full wave.
  double step_ns_;
  int tiles_;
  int steps_;
  double load_ns_;   ///< The memory's time for one step of one block.
  double split_ns_;  ///< For the partial sums of one split.
};

}  // namespace

Timed timed(const Form& form, const Shape& shape, double multiply_ns) {
  const int weights = shape.tile_channels() * Config{form, shape}.step_depth();
  const int token_bytes = shape.token_bytes() / shape.cluster;
  const double bytes = token_bytes + (weights * bytes_per_weight(form));
  return {shape, greater(multiply_ns, bytes * (1 / kSmBytesPerNs))};
}

const Timed& fastest_tile(const Form& form, const Sizes& sizes, const DeviceLimits& limits,
                          std::span<const Timed> tiles) {
  const int most = most_splits(form, sizes);
  const Timed* best = tiles.data();
  double best_ns = std::numeric_limits<double>::infinity();
  for (const Timed& tile : tiles) {
    const Estimate estimate(form, sizes, limits, tile);
    if (const double ns = estimate.ns(estimate.splits_in(1, most)); ns < best_ns) {
      best = &tile;
      best_ns = ns;
    }
  }
  return *best;
}

Proposal fastest(const Form& form, const Sizes& sizes, const DeviceLimits& limits,
                 const Timed& usual, std::span<const Timed> rivals) {
  const int most = most_splits(form, sizes);
  const Estimate of_usual(form, sizes, limits, usual);
  Proposal best{usual.shape, of_usual.splits_in(1, most)};
  double best_ns = kClearGain * of_usual.ns(best.splits);
  if (of_usual.memory_ns() >= best_ns) return best;
  const auto try_splits = [&](const Shape& shape, const Estimate& estimate) {
    int tried = 0;
    for (int waves = 1; waves <= kMostSplitWaves && tried < most; ++waves) {
      const int splits = estimate.splits_in(waves, most);
      if (splits == tried) continue;
      if (estimate.even_ns(splits) >= best_ns) return;
      tried = splits;
      if (const double ns = estimate.ns(splits); ns < best_ns) {
        best = {shape, splits};
        best_ns = ns;
      }
    }
  };
  try_splits(usual.shape, of_usual);
  for (const Timed& rival : rivals) {
    if (rival.shape != usual.shape) try_splits(rival.shape, Estimate(form, sizes, limits, rival));
  }
  return best;
}

Proposal faster_for_one_tile(const Form& form, const Sizes& sizes, const DeviceLimits& limits,
                             const Timed& usual, const Timed& rival) {
  Sizes full = sizes;
  full.tokens = usual.shape.tile_tokens();
  const bool stays = fastest(form, full, limits, usual, {&rival, 1}).shape == usual.shape;
  return fastest(form, sizes, limits, stays ? usual : rival);
}

}  // namespace pagewarp::gemm
