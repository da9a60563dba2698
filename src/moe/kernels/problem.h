// The two ends of a layer of experts, as the kernels and the CPU see them.
//
// A pair is a token and one of its picks. Each pair that names an expert gets a row, in the order
// of the experts and then of the pairs. The products and the gate work on those rows.
#pragma once

#include "device/types.h"
#include "gemm/kernels/problem.h"

namespace pagewarp::moe {

constexpr int kMaxExperts = 4096;
constexpr int kMaxPicks = 32;
constexpr int kMaxWidth = 1 << 16;
/// Of one pass, as each block of the scatter reads all their ids.
constexpr int kMaxPairs = 1 << 18;

constexpr int kScatterThreads = 1024;
constexpr int kScatterSharedBytes = (4 * 2 * (kMaxExperts + kScatterThreads)) + 512;
constexpr int kCombineThreads = 128;

constexpr int kSkipped = -1;
constexpr int kBadId = -2;
constexpr u32 kBadIdStatus = 64;

/// kSort is a scatter for a product that gathers: it says where the tokens are, and copies none.
enum class Step : int { kScatter, kQuantisedScatter, kCombine, kSort };

struct Config {
  Step step;
  Element type;

  friend constexpr bool operator==(const Config&, const Config&) = default;
};

struct Picks {
  const u8* ids;
  const int* expert_map;  ///< May be null.
  int known_ids;          ///< The entries of the map, or else `experts`.
  int experts;
  bool wide_ids;

  /// `load` reads device memory, like the next one's.
  template <class Load>
  [[nodiscard]] constexpr i64 id(int pair, Load load) const {
    return wide_ids ? load(reinterpret_cast<const i64*>(ids) + pair)
                    : load(reinterpret_cast<const int*>(ids) + pair);
  }

  /// Or kSkipped, or kBadId.
  template <class Load>
  [[nodiscard]] constexpr int expert(i64 id, Load load) const {
    if (id < 0 || id >= known_ids) return id == kSkipped ? kSkipped : kBadId;
    const int local = expert_map == nullptr ? static_cast<int>(id) : load(expert_map + id);
    return local >= kSkipped && local < experts ? local : kBadId;
  }
};

/// Gives each pair its row, copies the tokens there, and cuts each expert's rows into tiles.
struct Scatter {
  Picks picks;
  const u8* x;
  i64 x_stride;  ///< In bytes.
  int tokens;
  int token_picks;
  int width;
  int tile_tokens[2];  ///< Of each of the two products.

  int* pair_rows;  ///< Negative for a pair that has no row.
  u8* rows;        ///< [pairs, width]; for kSort, each row's offset in `x`, as a u32 of bytes.
  float* scales;   ///< If quantised: [block of the width, pairs]
  gemm::TokenTile* tiles[2];
  int* tile_counts;
  u32* status;  ///< May be null.

  [[nodiscard]] constexpr int pairs() const { return tokens * token_picks; }
};

struct ScatterArgs {
  Scatter scatter;
  int block_tokens;     ///< Their pairs are at most kScatterThreads.
  Divisor token_spans;  ///< Of whole blocks of scales.
};

/// Sums each token's weighted rows.
struct Combine {
  const u8* rows;
  const int* pair_rows;
  const float* weights;
  u8* out;
  i64 out_stride;  ///< In bytes.
  int tokens;
  int token_picks;
  int width;
};

struct CombineArgs {
  Combine combine;
  Divisor token_blocks;
};

}  // namespace pagewarp::moe
