#include "gemm/estimate.h"

#include <cmath>
#include <limits>

#include "gemm/choose.h"
#include "gemm/kernels/packed_layout.h"
#include "gemm/plain.h"

namespace pagewarp::gemm {
namespace {

// These and the tiles' steps are fitted to an H100's times for the sweep's products, each timed
// with every likely tile and way to split it, so that the least estimate falls on the least time.
constexpr double kIdleNs = 292;  ///< If no slot had a block to fetch weights ahead.
constexpr double kMemoryBytesPerNs = 3850;
constexpr double kL2BytesPerNs = 11760;
constexpr double kOutputNs = 0.089;  ///< For each of a tile's outputs.
constexpr double kPairNs = 2900;     ///< For blocks that share their tokens.
constexpr double kSumKernelNs = 1460;
constexpr double kSumKernelSplitNs = 41;
constexpr double kSplitBytesPerNs = 2840;  ///< Of partial sums, written and read back.
constexpr double kClusterSumNs = 650;
constexpr double kClusterSumSplitNs = 130;
constexpr double kSentOutputNs = 0.164;

/// From here on the card's power is the limit, and blocks that share their loads gain.
constexpr double kPowerBoundNs = 100'000;
constexpr double kUnsharedLoss = 0.1;
/// A thin last wave has more of the memory's rate and of the card's power than is estimated.
constexpr double kLastWaveDoubt = 1.03;

constexpr i64 kMostTiles = 1 << 26;  ///< The choice is the same for more.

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

}  // namespace

Estimate::Estimate(const Form& form, const Sizes& sizes, const DeviceLimits& limits,
                   const Timed& tile)
    : tile_(tile),
      sms_(limits.sms),
      slots_(limits.sms * tile.shape.blocks_per_sm),
      outputs_(tile.shape.rows() * tile.shape.columns) {
  const Shape& shape = tile.shape;
  const int step_depth = Config{form, shape}.step_depth();
  const int across_tokens = token_tiles(form, sizes, shape.tile_tokens());
  const i64 tiles = i64{across_tokens} * shape.cluster *
                    ceil_div(sizes.channels, shape.tile_channels() * shape.cluster);
  tiles_ = static_cast<int>(lesser(tiles, kMostTiles));
  steps_ = ceil_div(sizes.depth, step_depth);
  const double tile_tokens = static_cast<double>(sizes.tokens) / across_tokens;
  part_bytes_ = double{sizeof(u32)} * even_share(sizes.tokens, across_tokens, shape.cluster) *
                shape.tile_channels();
  // Tiles of the same weights share one read of them from memory, but not from L2.
  const double channel_bytes = step_depth * bytes_per_weight(form);
  const double memory_bytes = channel_bytes * sizes.experts * sizes.channels / tiles_;
  const double l2_bytes = (channel_bytes * shape.tile_channels()) +
                          (128.0 * shape.panels * tile_tokens / shape.cluster);
  loads_ = fourth_power(memory_bytes / kMemoryBytesPerNs) + fourth_power(l2_bytes / kL2BytesPerNs);
}

double Estimate::least_ns() const {
  return lesser(tile_.step_ns, tile_.crowded_step_ns / tile_.shape.blocks_per_sm) * tiles_ *
         steps_ / sms_;
}

double Estimate::ns(const Splits& splits) const {
  const int steps = ceil_div(steps_, splits.count);
  const int count = ceil_div(steps_, steps);
  const int whole = splits.whole_tiles * tile_.shape.cluster;
  const int parts = (tiles_ - whole) * count;
  if (splits.need_workspace() && parts * part_bytes_ > kMostWorkspaceBytes)
    return std::numeric_limits<double>::infinity();

  // The parts run beside the whole tiles that full waves leave.
  const int beside = whole % slots_;
  const bool crowded = splits.in_cluster && count > 2 && parts > usable_by_large_clusters(sms_);
  double ns = waves_ns(whole - beside, steps_, false) + waves_ns(beside + parts, steps, crowded);
  if (beside > 0) ns += (steps_ - steps) * step_ns(beside, false);
  ns += kIdleNs * greater(slots_ - whole - parts, 0) / slots_;

  if (splits.in_cluster) {
    ns += kClusterSumNs + (kClusterSumSplitNs * count) +
          (kSentOutputNs * outputs_ * (count - 1) / count);
  } else if (count > 1) {
    ns += kSumKernelNs + (kSumKernelSplitNs * count) + (parts * part_bytes_ / kSplitBytesPerNs);
  }
  ns += tile_.shape.cluster > 1 ? kPairNs : kUnsharedLoss * greater(ns - kPowerBoundNs, 0.0);
  return whole > 0 ? kLastWaveDoubt * ns : ns;
}

/// The limits of a step overlap less well the nearer they are to each other, as in a 4-norm.
double Estimate::step_ns(int blocks, bool crowded) const {
  const double on_sm = crowded || blocks > sms_ ? tile_.crowded_step_ns : tile_.step_ns;
  return std::sqrt(std::sqrt(fourth_power(on_sm) + (fourth_power(blocks) * loads_)));
}

double Estimate::waves_ns(int blocks, int steps, bool crowded) const {
  const auto wave_ns = [&](int size) {
    return (steps * step_ns(size, crowded)) + (kOutputNs * outputs_);
  };
  const int full = blocks / slots_;
  const int rest = blocks % slots_;
  return (full > 0 ? full * wave_ns(slots_) : 0) + (rest > 0 ? wave_ns(rest) : 0);
}

}  // namespace pagewarp::gemm
