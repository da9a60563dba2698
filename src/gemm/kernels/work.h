// How the tiles of a product are dealt to blocks. Host and device share it.
#pragma once

#include "device/types.h"
#include "gemm/kernels/problem.h"

namespace pagewarp::gemm {

struct Work {
  TokenTile tokens;
  int first_channel;  ///< In a cluster it may be past the last channel.
  int split;
  int first_step;
  int steps;  ///< At least 1.
};

/// Clusters take turns in order. Those that run together cover a band of token tiles, which stays
/// in L2, and a few tiles of channels.
struct Division {
  int clusters;           ///< That are launched.
  int token_tiles;        ///< If the product is grouped, the most that there can be.
  int tile_tokens;        ///< Of each but the last. The kernel's tile may have room for more.
  Divisor splits;         ///< Of the depth. None is empty.
  Divisor channel_turns;  ///< Tiles of channels, over the size of a cluster.
  Divisor band;           ///< Token tiles. It divides `token_tiles`, and is 1 if grouped.
  int split_steps;
  int steps;

  /// `load` reads device memory, like the next one's.
  template <class Load>
  [[nodiscard]] constexpr int turns(Config config, const Problem& problem, Load load) const {
    const int tiles = config.form.grouped ? load(problem.token_tile_count) : token_tiles;
    return tiles * channel_turns.value * splits.value;
  }

  /// Of the block with this rank in its cluster.
  template <class Load>
  [[nodiscard]] constexpr Work work(Config config, const Problem& problem, int turn, int rank,
                                    Load load) const {
    const int tile = splits.quotient(turn);
    const int column = band.quotient(tile);
    const int band_index = channel_turns.quotient(column);
    const int token_tile = tile + ((band_index - column) * band.value);
    const int channel_turn = column - (band_index * channel_turns.value);
    const int split = turn - (tile * splits.value);
    const int first = token_tile * tile_tokens;
    TokenTile tokens{0, first, lesser(problem.tokens - first, tile_tokens), 0};
    if (config.form.grouped) tokens = load(problem.token_tiles + token_tile);
    return {.tokens = tokens,
            .first_channel =
                ((channel_turn * config.shape.cluster) + rank) * config.shape.tile_channels(),
            .split = split,
            .first_step = split * split_steps,
            .steps = lesser(split_steps, steps - (split * split_steps))};
  }
};

struct RunArgs {
  Problem problem;
  Division division;
  /// If the depth is split: the bare sums as [split, token, channel], float32, or int32 for kI8. A
  /// second kernel adds them in order, and finishes them.
  u32* partials;
};

struct HopperArgs {
  TensorMap token_map;  ///< Axes: depth, token, 1, 1. A box is a panel of a block's part of a tile.
  TensorMap weight_map;  ///< If not packed. Axes: depth, channel, expert, 1. A box is a tile's
                         ///< panel, or with a gate a slab's.
  RunArgs run;
  const u32* row_offsets;  ///< If it gathers: in bytes, from `activations`.
};

}  // namespace pagewarp::gemm
