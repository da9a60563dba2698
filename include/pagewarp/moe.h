// Mixture of experts: routing, and the layer of experts. On a GPU each call only enqueues kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pagewarp/error.h"
#include "pagewarp/layers.h"
#include "pagewarp/packed.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

/// From a router's logits to scores. kIdentity is for those that are scores already.
enum class Scoring : std::uint8_t { kSoftmax, kSigmoid, kIdentity };

/// There are at most 2^24 tokens, 1024 experts and 32 picks. Last axes have stride 1.
struct RoutingTensors {
  TensorView logits;   ///< kFloat32, kFloat16 or kBFloat16 [tokens, experts]
  TensorView bias;     ///< Optional: [experts], of any of those types. It only affects the choice.
  TensorView ids;      ///< int32, uint32 or int64 [tokens, picks]
  TensorView weights;  ///< [tokens, picks], of any of the three floating-point types
};

struct RoutingOptions {
  Scoring scoring = Scoring::kSoftmax;
  bool renormalize = false;  ///< Divides a token's weights by their sum, unless that is 0.
  float scale = 1;           ///< Then multiplies them.
  /// Equal runs of experts, at most 32. A group is worth its best score, or with a bias the sum of
  /// its two best biased scores.
  int groups = 1;
  int kept_groups = 1;  ///< Picks come from this many of the best groups.
};

/// Picks each token's best experts by score + bias, best first, with ties to the lower id. Their
/// weights are the scores without the bias. A NaN logit ranks last and scores 0, so a token's ids
/// are always distinct and in range.
void route_tokens(const RoutingTensors& tensors, const RoutingOptions& options = {},
                  Stream stream = nullptr);

/// One matrix for each of up to 4096 experts: either `values` or `packed`.
struct ExpertWeights {
  /// [experts, channels, depth], of the activations' type or kFloat8E4M3. Rows have stride 1 and
  /// start on multiples of 16 bytes.
  TensorView values;
  /// Only for FP8: kFloat32 [experts, ceil(channels / 128), ceil(depth / 128)]. The activations
  /// are then quantised too, with a scale for each 128 channels of a token.
  TensorView scales;
  PackedWeights packed;  ///< kInt4 or kInt8, with experts
};

/// expert(x) = (activation(x * gate^T) * (x * up^T)) * down^T. The width and the inner width are
/// multiples of 8, or of 16 as a depth of FP8, up to 2^16.
struct Experts {
  ExpertWeights gate_up;  ///< [experts, 2 * inner width, width]: the gate's rows, then the others
  ExpertWeights down;     ///< [experts, width, inner width]
  Activation activation = Activation::kSilu;
};

/// There are at most 2^24 tokens and 32 picks. Rows of `x` and `out` have stride 1 and start on
/// multiples of 16 bytes. The other tensors are contiguous.
struct ExpertTensors {
  TensorView x;  ///< kFloat16 or kBFloat16 [tokens, width]
  /// int32 or int64 [tokens, picks]. -1 is skipped. So is any other id that names no expert, which
  /// sets kStatusBadExpertId.
  TensorView ids;
  TensorView weights;  ///< kFloat32 [tokens, picks]
  /// Optional: int32 [any], from an id to an index of `Experts`, or to -1 for an expert held
  /// elsewhere.
  TensorView expert_map;
  TensorView out;  ///< Of the shape and type of `x`, which it may be.
  /// Of any content, and enough for at least one token. If it is short, tokens go in several
  /// passes, each of which reads the weights.
  TensorView workspace;
  TensorView status;  ///< Optional: one int32, in which faults set their bits
};

/// All that `expert_layer` can use for so many tokens, on any device and with any weights.
std::size_t expert_workspace_bytes(int tokens, int picks, int width, int inner_width);

/// out[t] = the sum of weights[t, p] * expert ids[t, p] of x[t], in float32 and in the order of p.
void expert_layer(const Experts& experts, const ExpertTensors& tensors, Stream stream = nullptr);

}  // namespace pagewarp
