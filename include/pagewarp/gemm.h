// Products of 8-bit activations and 8-bit weights: out = a * weights^T, scaled, plus a bias.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pagewarp/error.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

/// How Hopper adds FP8 products. Other devices, INT8 and block scales always use kFull.
enum class GemmSums : std::uint8_t {
  kFull,  ///< Short runs of products are added in float32.
  kFast,  ///< The sum stays in the tensor cores, which keep about 14 bits of it.
};

/// out[t, c] = a_scales[t] * weight_scales[c] * (sum - a_zeros[t] * weight_sums[c]) + bias[c],
/// where the sum is over k of a[t, k] * weights[c, k]. An INT8 sum is exact, and so is its
/// correction if the result fits in an int32.
///
/// Scales and zeros are one value, or one for each row, as [rows] or [rows, 1]. FP8 may instead
/// have scales for blocks: `a_scales` [tokens, ceil(depth / 128)] with `weight_scales`
/// [ceil(channels / 128), ceil(depth / 128)]. Each 128 of the depth is then scaled on its own.
///
/// Rows of `a`, `weights` and `out` are contiguous, start on multiples of 16 bytes, and do not
/// overlap. The other inputs may have any strides that are not negative. There are at most 2^24
/// tokens and 2^24 channels, and 2^40 outputs. Channels are a multiple of 8. The depth is a
/// multiple of 16, from 16 to 2^20 for FP8 and to 2^16 for INT8.
struct ScaledGemmTensors {
  TensorView a;              ///< kFloat8E4M3 or kInt8 [tokens, depth]
  TensorView weights;        ///< [channels, depth], of the type of `a`
  TensorView a_scales;       ///< Optional: float32; 1 if not given
  TensorView weight_scales;  ///< Optional: float32; 1 if not given
  TensorView bias;           ///< Optional: [channels], of the type of `out`
  TensorView a_zeros;        ///< Optional, with `weight_sums`: int32; 1 if not given
  TensorView weight_sums;    ///< Optional, for INT8: int32 [channels], the sum of each row
  TensorView out;            ///< kFloat16 or kBFloat16 [tokens, channels]
  /// Optional: contiguous memory of any size and content, aligned to 16 bytes. It lets a GPU split
  /// the depth of a small product, which is faster, and changes the rounding of FP8 sums.
  TensorView workspace;
};

/// No product uses more workspace than this, whatever its shape.
std::size_t gemm_workspace_bytes();

/// On a GPU it only enqueues one or two kernels.
void scaled_gemm(const ScaledGemmTensors& tensors, GemmSums sums = GemmSums::kFull,
                 Stream stream = nullptr);

}  // namespace pagewarp
