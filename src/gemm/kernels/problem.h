// One product out = activations * weights^T, as every back end sees it once it has been checked.
//
// The activations are [tokens, depth], and the weights [channels, depth], or one such matrix for
// each expert.
#pragma once

#include "device/types.h"

namespace pagewarp::gemm {

/// The type of the activations, and of the products.
enum class Operand : int { kF16, kBF16, kE4M3, kI8 };

constexpr int operand_bytes(Operand type) { return type <= Operand::kBF16 ? 2 : 1; }

/// For the floating-point ones.
constexpr Element element_of(Operand type) { return static_cast<Element>(type); }

enum class Weights : int {
  kPlain,        ///< Rows of the activations' type.
  kBlockScaled,  ///< The same in e4m3, with scales for each kScaleBlock of the depth.
  kInt4,         ///< This and the others are packed.
  kInt8,
  kSparseFp8,
  kSparseInt4,
};

constexpr int kScaleBlock = 128;

enum class Gate : int { kNone, kSilu, kGelu, kGeluTanh };

/// The work of its neighbours that a grouped product takes on. gemm/fusion.h says when it can.
struct Fusion {
  /// With one, the output has half the channels: gate(first half) * second half.
  Gate gate;
  /// Whether each row of the activations is at an offset of its own.
  bool gathers;

  friend constexpr bool operator==(const Fusion&, const Fusion&) = default;
};

/// What the data's form changes in a kernel.
struct Form {
  Weights weights;
  Operand type;
  Element out_type;
  bool fast_sums;  ///< FP8 sums may stay in the tensor cores' short accumulator.
  int group;       ///< Of packed weights: depth that shares a scale, or 0.
  bool zero_points;
  bool
      grouped;  ///< Whether there are experts. Then the scales and the bias of Problem are missing.
  Fusion fusion;

  friend constexpr bool operator==(const Form&, const Form&) = default;
};

/// How a kernel divides a product. A slab is the 64 rows of one wgmma, or of four warps' mma.sync.
struct Shape {
  int warpgroups;   ///< That multiply.
  int slabs;        ///< Of each of them.
  int columns;      ///< Of a slab: a multiple of 16.
  bool token_rows;  ///< Whether rows are tokens and columns channels, or the other way round.
  int panels;       ///< A step takes this many times 128 bytes of each token.
  int stages;
  int weight_bytes;  ///< Of a stage, with any scales: a multiple of 1024.
  int cluster;       ///< 1 or 2: blocks that share their tokens, and load a part of them each.
  int blocks_per_sm;

  [[nodiscard]] constexpr int rows() const { return warpgroups * slabs * 64; }
  [[nodiscard]] constexpr int tile_tokens() const { return token_rows ? rows() : columns; }
  [[nodiscard]] constexpr int tile_channels() const { return token_rows ? columns : rows(); }
  [[nodiscard]] constexpr int token_bytes() const { return tile_tokens() * panels * 128; }
  [[nodiscard]] constexpr int stage_bytes() const { return token_bytes() + weight_bytes; }
  friend constexpr bool operator==(const Shape&, const Shape&) = default;
};

struct Config {
  Form form;
  Shape shape;

  [[nodiscard]] constexpr int step_depth() const {
    return shape.panels * 128 / operand_bytes(form.type);
  }
  friend constexpr bool operator==(const Config&, const Config&) = default;
};

/// An optional array of up to three axes. Strides count elements, and are 0 where it does not vary.
template <class T>
struct Strided {
  const T* data;
  i64 expert_stride;
  i64 stride;        ///< From one token, channel or block of channels to the next.
  i64 depth_stride;  ///< From one block of the depth to the next.

  [[nodiscard]] constexpr const T* at(int expert, int index, int block = 0) const {
    return data + (expert * expert_stride) + (index * stride) + (block * depth_stride);
  }
};

/// Up to a tile's worth of adjacent tokens that go to one expert.
struct alignas(16) TokenTile {
  int expert;
  int first;
  int count;
  int unused;
};

/// out[t, c] = token_scales[t] * channel_scales[c] * (sum - zero[t] * channel_sums[c]) + bias[c].
/// A missing scale is 1, and so is a missing zero if there are channel sums.
struct Problem {
  const u8* activations;
  i64 token_stride;  ///< In bytes, like the next three.
  const u8* weights;
  i64 channel_stride;  ///< Not for packed weights.
  i64 expert_stride;
  i64 out_stride;
  u8* out;
  int tokens;
  int channels;  ///< A multiple of 8.
  int depth;     ///< A multiple of 16 bytes of activations.
  int experts;   ///< 1 if the product is not grouped.

  Strided<float> token_scales;
  Strided<float> channel_scales;
  Strided<int> token_zeros;
  Strided<int> channel_sums;
  Strided<u16> bias;                    ///< Of the output's type.
  Strided<float> token_block_scales;    ///< [token, block of depth]
  Strided<float> channel_block_scales;  ///< [expert, block of channels, block of depth]

  /// Only if grouped. Our own kernels write them, for the shape's `tile_tokens()`, so they are
  /// sound.
  const TokenTile* token_tiles;
  const int* token_tile_count;
};

}  // namespace pagewarp::gemm
