// Products with weights that are packed once, ahead of time, for the tensor cores.
//
// Packed weights are one run of bytes. It is the same for every device, and every later release
// opens it. docs/packed-weights.md gives the format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "pagewarp/error.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

inline constexpr std::size_t kPackedHeaderBytes = 128;

enum class PackedKind : std::uint8_t { kInt4 = 1, kInt8 = 2, kSparseFp8 = 3, kSparseInt4 = 4 };

/// What the header of packed weights says. The host keeps it, so that no call reads the device.
struct PackedInfo {
  PackedKind kind = PackedKind::kInt4;
  DType dtype = DType::kFloat16;  ///< Of the activations.
  int experts = 0;                ///< 0 if there is no axis of experts. At most 4096.
  int channels = 0;               ///< A multiple of 8, up to 2^20, like the next.
  int depth = 0;
  int group = 0;  ///< The stored columns that share a stored scale.
  bool zero_points = false;
  /// With act-order, the number of columns once they are sorted by group and padded. Else 0.
  int sorted_depth = 0;
  std::int64_t bytes = 0;  ///< Of the whole run.

  friend constexpr bool operator==(const PackedInfo&, const PackedInfo&) = default;
};

struct PackedWeights {
  PackedInfo info;
  TensorView data;  ///< uint8 [info.bytes], aligned to 16 bytes
};

enum class CheckpointFormat : std::uint8_t { kGptq, kGptqV2, kAwq, kCompressedTensors };

/// A layer of N channels and depth K in G groups, as its checkpoint stores it. The tensors are on
/// the CPU, with any strides, and all or none have a leading axis of experts. With p = 32 / bits:
///
///     format               weights    scales  zeros
///     GPTQ                 [K/p, N]   [G, N]  [G, N/p]
///     AWQ                  [K, N/p]   [G, N]  [G, N/p]
///     compressed-tensors   [N, K/p]   [N, G]  [N/p, G]
struct Checkpoint {
  CheckpointFormat format = CheckpointFormat::kGptq;
  int bits = 4;            ///< 4 or 8. AWQ has 4.
  int group_size = 0;      ///< A multiple of 32, or 0 for a whole row.
  TensorView weights;      ///< int32
  TensorView scales;       ///< kFloat16, kBFloat16 or kFloat32
  TensorView zeros;        ///< Optional: int32. Every zero point is 2^(bits-1) if not given.
  TensorView group_index;  ///< Optional: int32 [K], each column's group. Experts need it sorted.
  /// Of the activations: kFloat16 or kBFloat16. Scales are rounded to it. Theirs if not given.
  std::optional<DType> dtype;
};

/// What `pack_weights` will make of a checkpoint.
PackedInfo packed_info(const Checkpoint& checkpoint);

/// `out` is uint8 [packed_info(checkpoint).bytes] on the CPU.
void pack_weights(const Checkpoint& checkpoint, const TensorView& out);

/// Reads the header of stored weights of `bytes` in all. `header` is in host memory, and has
/// kPackedHeaderBytes unless `bytes` is less. Throws ValueError if this release cannot use them.
PackedInfo read_packed_header(const void* header, std::size_t bytes);

/// Writes the weights that products use. Both are on the CPU. `out` is [channels, depth] after any
/// axis of experts, with a last stride of 1, and is kFloat32, kFloat16 or kBFloat16.
void unpack_weights(const PackedWeights& weights, const TensorView& out);

/// Rows of `a` and `out` have stride 1 and start on multiples of 16 bytes.
struct PackedGemmTensors {
  TensorView a;         ///< [tokens, depth], of `info.dtype`
  TensorView a_scales;  ///< Optional, for FP8 activations only: kFloat32 [tokens], or one value
  TensorView bias;      ///< Optional: [channels], of the type of `out`
  TensorView out;       ///< [tokens, channels], of `info.dtype`; for FP8, kFloat16 or kBFloat16
  /// Of any content. It is optional but for act-order, which needs 2 * tokens * `sorted_depth`
  /// bytes. With more, a GPU runs small products faster.
  TensorView workspace;
};

/// A workspace of this size serves every call with up to so many tokens.
std::size_t packed_gemm_workspace_bytes(const PackedInfo& info, int tokens);

/// out = a * weights^T + bias, summed in float32, for weights without experts. On a GPU
/// it only enqueues kernels.
void packed_gemm(const PackedWeights& weights, const PackedGemmTensors& tensors,
                 Stream stream = nullptr);

// 2:4 sparse weights have at most two non-zeros in each aligned four of the depth. They are one
// matrix, without act-order. Products skip the other two; see docs/sparse-weights.md.

/// FP8 weights of N channels and depth K, a multiple of 16. The tensors are on the CPU, with any
/// strides.
struct Fp8Checkpoint {
  TensorView weights;  ///< kFloat8E4M3 [N, K], or with a bitmask the kept values, [N, K/2]
  TensorView scales;   ///< kFloat16, kBFloat16 or kFloat32: one value, [N] or [N, 1]
  TensorView bitmask;  ///< Optional: uint8 [N, K/8]. Bit k % 8 of byte k / 8 keeps column k.
};

/// What `pack_sparse_weights` will make. A Checkpoint must have 4 bits, and a weight of it is zero
/// where its code equals its zero point.
PackedInfo sparse_packed_info(const Checkpoint& checkpoint);
PackedInfo sparse_packed_info(const Fp8Checkpoint& checkpoint);

/// `out` is uint8 [sparse_packed_info(checkpoint).bytes] on the CPU. Throws ValueError, with the
/// place, if the weights are not 2:4.
void pack_sparse_weights(const Checkpoint& checkpoint, const TensorView& out);
void pack_sparse_weights(const Fp8Checkpoint& checkpoint, const TensorView& out);

}  // namespace pagewarp
