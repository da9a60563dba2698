// The types and sizes of one specialisation. The program defines `kConfig` and `Variant` first.
#pragma once

#include "attention/kernels/config.h"
#include "attention/kernels/features.h"
#include "attention/kernels/problem.h"
#include "attention/kernels/work.h"
#include "device/tile.cuh"
#include "device/types.h"

namespace pagewarp::attn {

constexpr u32 kFeatures = kConfig.features;
constexpr Element kScoreType = kConfig.keys().operand;     ///< Of Q and K in their product.
constexpr Element kWeightType = kConfig.values().operand;  ///< Of the weights and V in theirs.
constexpr Element kOutType = kConfig.out_type;
constexpr int kHeadDim = kConfig.head_dim;
constexpr int kValueDim = kConfig.value_dim;
constexpr int kMathWarps = kConfig.math_warps;
constexpr int kTileRows = kConfig.tile_rows();
constexpr int kTileKeys = kConfig.tile_keys;
constexpr int kThreads = kConfig.threads();

constexpr bool has_feature(u32 any_of) { return (kFeatures & any_of) != 0; }

/// Instructions along a dot product, and along a tile's keys.
constexpr int kDimSteps = ceil_div(kHeadDim * element_bytes(kScoreType), 32);
constexpr int kKeySteps = kTileKeys / 16;
/// The floats that a thread holds of 16 rows of scores, and of sums.
constexpr int kScoreCount = kTileKeys / 2;
constexpr int kSumCount = round_up(kValueDim, 32) / 2;

/// A Route as a type, for tiles of `kRows` rows.
template <Route kRoute, int kRows>
struct Side {
  static constexpr Element kStored = kRoute.stored;
  static constexpr Element kOperand = kRoute.operand;
  static constexpr int kDim = kRoute.dim;
  static constexpr bool kScaled = kRoute.scaled;
  static constexpr bool kRotated = kRoute.rotated;
  static constexpr bool kStaged = kRoute.staged();
  static constexpr bool kConverted = kRoute.converted();
  static constexpr bool kBoxes = kRoute.boxes();
  /// A rotation can carry e5m2 past the range of fp16, so such rows are halved.
  static constexpr float kShrink =
      kRotated && !kScaled && kStored == Element::kE5M2 && kOperand == Element::kF16 ? 0.5F : 1.0F;

  using StoredTile = Tile<kRows, kDim * element_bytes(kStored)>;
  using OperandTile = Tile<kRows, kDim * element_bytes(kOperand)>;
  static constexpr int kStagingBytes = kStaged ? StoredTile::kBytes : 0;
};

struct Queries : Side<kConfig.queries(), kTileRows> {};

struct Keys : Side<kConfig.keys(), kTileKeys> {
  /// A hidden key's score is replaced, whatever it was; but a weight of 0 times NaN is NaN.
  static constexpr bool kMayHoldGarbage = true;
  static PW_INLINE const KvRows& rows(const Problem& problem) { return problem.k; }
  static PW_INLINE const TensorMap& map(const HopperArgs& args) { return args.k_map; }
  static PW_INLINE const RowScales& scales(const Problem& problem) { return problem.k_scale; }
};

struct Values : Side<kConfig.values(), kTileKeys> {
  static constexpr bool kMayHoldGarbage = false;
  static PW_INLINE const KvRows& rows(const Problem& problem) { return problem.v; }
  static PW_INLINE const TensorMap& map(const HopperArgs& args) { return args.v_map; }
  static PW_INLINE const RowScales& scales(const Problem& problem) { return problem.v_scale; }
};

using QueryTile = Queries::OperandTile;
using KeyTile = Keys::OperandTile;
using ValueTile = Values::OperandTile;

}  // namespace pagewarp::attn
