// Norms, gated activations and quantisers.
//
// Each works on rows: the last axis of a kFloat16, kBFloat16 or kFloat32 tensor that is
// [tokens, width] or [tokens, heads, width]. That axis has stride 1. There are at most 2^30 rows,
// 2^24 columns and 2^38 elements. Rows that start on multiples of 16 bytes, with a width that is a
// multiple of 8, are the fastest. Arithmetic is in float32, and a result is rounded once.
//
// On a GPU each call only enqueues its work.
#pragma once

#include <cstdint>

#include "pagewarp/error.h"
#include "pagewarp/kv_layout.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

/// Where a layer's rows go. FP8 and kInt8 store real / scale, to nearest even, and saturate.
struct LayerOutput {
  TensorView values;  ///< Of the input's type, or an FP8 type, or kInt8
  Scale scale;        ///< Only for quantising. Its tensor has one element.
  /// Optional, instead of `scale`: float32 with any strides, which receives the scales that make
  /// the largest finite magnitudes just fit. Its shape says what shares a scale:
  /// - the shape of `values` without its last axis, or with 1 there: a row;
  /// - with ceil(width / 128) there: 128 columns of a row;
  /// - no axes, for `quantize` only: the whole tensor.
  TensorView scales;
  bool power_of_two_scales = false;  ///< Rounds each of `scales` up to a power of two.
};

enum class NormKind : std::uint8_t {
  kRms,    ///< x / sqrt(mean(x^2) + eps)
  kLayer,  ///< The same, of x - mean(x)
};

struct NormTensors {
  TensorView x;
  /// Optional, of the shape and type of `x`. It becomes x + residual, and the norm is of that sum
  /// before it is rounded.
  TensorView residual;
  TensorView weight;  ///< Optional: [width] or [heads, width], of the type of `x` or kFloat32
  TensorView bias;    ///< Optional, with `weight`: of its shape and type
};

struct NormOptions {
  NormKind kind = NormKind::kRms;
  float eps = 1e-6F;
  float weight_offset = 0;  ///< Added to each weight: 1 for Gemma.
};

/// out = norm(x) * (weight + weight_offset) + bias. `out.values` may be `x` itself.
void norm(const NormTensors& tensors, const LayerOutput& out, const NormOptions& options = {},
          Stream stream = nullptr);

enum class Activation : std::uint8_t { kSilu, kGelu, kGeluTanh };

/// out = activation(first half of a row) * its second half. `x` is twice as wide as `out.values`.
void gated_activation(const TensorView& x, const LayerOutput& out,
                      Activation activation = Activation::kSilu, Stream stream = nullptr);

/// out = x, in an FP8 type or kInt8.
void quantize(const TensorView& x, const LayerOutput& out, Stream stream = nullptr);

}  // namespace pagewarp
