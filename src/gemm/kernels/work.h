// How the tiles of a product are dealt to blocks. Host and device share it.
#pragma once

#include "device/types.h"
#include "gemm/kernels/problem.h"

namespace pagewarp::gemm {

struct Work {
  TokenTile tokens;
  int first_channel;  ///< In a cluster it may be past the last channel.
  int split;
  int part;  ///< Which of the partial sums it makes; negative if the tile is not split.
  int first_step;
  int steps;  ///< At least 1.
};

/// Clusters take turns in order. Those that run together cover a band of token tiles, which stays
/// in L2, and a few tiles of channels. Here a tile is those of all a cluster's blocks.
struct Division {
  int clusters;           ///< That are launched.
  int token_tiles;        ///< If the product is grouped, the most that there can be.
  int tile_tokens;        ///< Of each but the last. The kernel's tile may have room for more.
  int whole_tiles;        ///< Each of these first ones is a turn, and each split of the others.
  Divisor splits;         ///< Of the depth. None is empty.
  Divisor channel_turns;  ///< Tiles of channels.
  Divisor band;           ///< Token tiles. It divides `token_tiles`, and is 1 if grouped.
  int split_steps;
  int steps;

  [[nodiscard]] constexpr int split_tiles() const {
    return (token_tiles * channel_turns.value) - whole_tiles;
  }

  /// `load` reads device memory, like the next one's.
  template <class Load>
  [[nodiscard]] constexpr int turns(Config config, const Problem& problem, Load load) const {
    if (config.form.grouped) return load(problem.token_tile_count) * channel_turns.value;
    return whole_tiles + (split_tiles() * splits.value);
  }

  /// Of the block with this rank in its cluster.
  template <class Load>
  [[nodiscard]] constexpr Work work(Config config, const Problem& problem, int turn, int rank,
                                    Load load) const {
    const bool whole = config.form.grouped || turn < whole_tiles;
    const int later = whole ? 0 : turn - whole_tiles;
    const int split = later - (splits.quotient(later) * splits.value);
    const int tile = whole ? turn : whole_tiles + splits.quotient(later);
    const int column = band.quotient(tile);
    const int band_index = channel_turns.quotient(column);
    const int token_tile = tile + ((band_index - column) * band.value);
    const int channel_turn = column - (band_index * channel_turns.value);
    const int first = token_tile * tile_tokens;
    TokenTile tokens{0, first, lesser(problem.tokens - first, tile_tokens), 0};
    if (config.form.grouped) tokens = load(problem.token_tiles + token_tile);
    return {.tokens = tokens,
            .first_channel =
                ((channel_turn * config.shape.cluster) + rank) * config.shape.tile_channels(),
            .split = split,
            .part = whole ? -1 : (later * config.shape.cluster) + rank,
            .first_step = split * split_steps,
            .steps = whole ? steps : lesser(split_steps, steps - (split * split_steps))};
  }
};

struct RunArgs {
  Problem problem;
  Division division;
  /// The splits' bare sums as [part, token, channel] of a tile: float32, or int32 for kI8. A second
  /// kernel adds them in order, and finishes them.
  u32* partials;
  /// Instead, the splits of each tile are launched as a cluster, which adds them up itself.
  bool sums_in_cluster;

  [[nodiscard]] constexpr bool leaves_partials(const Work& work) const {
    return work.part >= 0 && !sums_in_cluster;
  }

  [[nodiscard]] constexpr u32* partial_row(int part, int token, int tile_channels) const {
    return partials + (((part * division.tile_tokens) + token) * tile_channels);
  }
};

struct HopperArgs {
  TensorMap token_map;  ///< Axes: depth, token, 1, 1. A box is a panel of a block's part of a tile.
  TensorMap weight_map;  ///< If not packed. Axes: depth, channel, expert, 1. A box is a tile's
                         ///< panel, or with a gate a slab's.
  RunArgs run;
  const u32* row_offsets;  ///< If it gathers: in bytes, from `activations`.
};

}  // namespace pagewarp::gemm
