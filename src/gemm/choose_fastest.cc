#include "gemm/choose_fastest.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "gemm/choose.h"
#include "gemm/kernels/packed_layout.h"
#include "gemm/plain.h"

namespace pagewarp::gemm {
namespace {

// These and the tiles' steps are fitted to an H100's times for the sweep's products, each timed
// with every tile, so that the least estimate falls on the least time.
constexpr double kLaunchNs = 1170;
constexpr double kMemoryBytesPerNs = 3360;
constexpr double kL2BytesPerNs = 12200;
constexpr double kOutputNs = 0.117;  ///< For each of a tile's outputs.
constexpr double kTwoBlocks = 1.21;  ///< How much longer a step takes if its SM has two blocks.
constexpr double kSumKernelNs = 1400;
constexpr double kSplitBytesPerNs = 2720;  ///< Of partial sums, written and read back.

/// What splits may fill. The workspace holds few more.
constexpr std::array kHalfWaves{0, 1, 2, 4, 6, 8};
constexpr i64 kMostTiles = 1 << 29;  ///< More than in any product that is run.
constexpr int kFewTokens = 64;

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

double fourth_power(double value) { return (value * value) * (value * value); }

/// Of one shape. Blocks run in waves, each as slow as its busiest SM or as its loads.
class Estimate {
 public:
  Estimate(const Form& form, const Sizes& sizes, const DeviceLimits& limits, const Timed& tile)
      : sms_(limits.sms),
        slots_(limits.sms * tile.shape.blocks_per_sm),
        step_ns_(tile.step_ns),
        output_ns_(kOutputNs * tile.shape.rows() * tile.shape.columns),
        split_ns_(static_cast<double>(split_bytes(sizes.tokens, sizes.channels)) /
                  kSplitBytesPerNs) {
    const Shape& shape = tile.shape;
    const int step_depth = Config{form, shape}.step_depth();
    const int across_tokens = token_tiles(form, sizes, shape.tile_tokens());
    const i64 tiles = i64{across_tokens} * shape.cluster *
                      ceil_div(sizes.channels, shape.tile_channels() * shape.cluster);
    tiles_ = static_cast<int>(lesser(tiles, kMostTiles));
    steps_ = ceil_div(sizes.depth, step_depth);
    // Tiles of the same weights share one read of them from memory, but not from L2.
    const double channel_bytes = step_depth * bytes_per_weight(form);
    const double memory_bytes = channel_bytes * sizes.experts * sizes.channels / tiles_;
    const double l2_bytes = (channel_bytes * shape.tile_channels()) +
                            (128.0 * shape.panels * sizes.tokens / across_tokens / shape.cluster);
    loads_ =
        fourth_power(memory_bytes / kMemoryBytesPerNs) + fourth_power(l2_bytes / kL2BytesPerNs);
  }

  [[nodiscard]] double ns(int splits) const {
    const int steps = ceil_div(steps_, splits);
    const int not_empty = ceil_div(steps_, steps);
    const int blocks = tiles_ * not_empty;
    const int full_waves = blocks / slots_;
    return fixed_ns(not_empty) + (full_waves > 0 ? full_waves * wave_ns(slots_, steps) : 0) +
           wave_ns(blocks % slots_, steps);
  }

  /// What it takes besides its waves.
  [[nodiscard]] double fixed_ns(int splits) const {
    return kLaunchNs + (splits > 1 ? kSumKernelNs + (splits * split_ns_) : 0);
  }

  /// The splits that fill so many halves of a wave.
  [[nodiscard]] int splits_in(int half_waves) const { return half_waves * slots_ / 2 / tiles_; }

 private:
  /// The limits of a step overlap less well the nearer they are to each other, as in a 4-norm.
  [[nodiscard]] double wave_ns(int blocks, int steps) const {
    if (blocks == 0) return 0;
    const double on_sm = blocks > sms_ ? kTwoBlocks * step_ns_ : step_ns_;
    const double step = std::sqrt(std::sqrt(fourth_power(on_sm) + (fourth_power(blocks) * loads_)));
    return (steps * step) + output_ns_;
  }

  int sms_;
  int slots_;  ///< The blocks of a full wave.
  double step_ns_;
  double output_ns_;
  double split_ns_;  ///< For the partial sums of one split.
  int tiles_;
  int steps_;
  double loads_;  ///< The fourth powers of the memory's and L2's times for one step of one block.
};

bool suits(const Timed& tile, const Form& form, const Sizes& sizes) {
  const int room = tile.shape.tile_tokens();
  if (form.grouped) return true;
  if (sizes.tokens > kFewTokens) return room > kFewTokens && sizes.tokens >= tile.least_tokens;
  return std::cmp_equal(room, std::bit_ceil(static_cast<u32>(greater(sizes.tokens, 16))));
}

}  // namespace

Proposal fastest(const Form& form, const Sizes& sizes, const DeviceLimits& limits,
                 std::span<const Timed> tiles) {
  const int most = most_splits(form, sizes);
  Proposal best;
  double best_ns = std::numeric_limits<double>::infinity();
  for (const Timed& tile : tiles) {
    if (!suits(tile, form, sizes)) continue;
    const Estimate estimate(form, sizes, limits, tile);
    int tried = 0;
    for (const int half_waves : kHalfWaves) {
      const int splits = clamp(estimate.splits_in(half_waves), 1, most);
      if (splits == tried) continue;
      if (estimate.fixed_ns(splits) >= best_ns) break;
      tried = splits;
      if (const double ns = estimate.ns(splits); ns < best_ns) {
        best = {tile.shape, splits};
        best_ns = ns;
      }
    }
  }
  return best;
}

}  // namespace pagewarp::gemm
