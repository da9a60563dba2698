// A user's own kind of attention, compiled into the same kernels. It needs a GPU.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "pagewarp/tensor.h"

namespace pagewarp {

struct VariantParameter {
  std::string name;  ///< A C++ identifier, by which the source reads it.
  /// Scalars: kFloat32, kInt32 or kInt64. Tensors: those, kFloat16, kBFloat16, kUInt8 or kBool.
  DType dtype = DType::kFloat32;
  bool is_tensor = false;  ///< `name[i]` is element i of a contiguous tensor, or 0 outside it.

  friend bool operator==(const VariantParameter&, const VariantParameter&) = default;
};

/// `source` defines any of these functions, in C++:
///
///     float score(float score, Place at)    changes a scaled, capped and biased score
///     bool keep(Place at)                   hides the key if false
///     void total(float& max, float& sum, Place at)
///                                           edits a row's sum of exp(score - max), once
///     float output(float value, int column, float lse, Place at)
///                                           changes an element of the result
///
/// `Place` has the ints `request`, `query`, `key`, `position` (the query's, counted from the
/// request's first key), `query_head`, `kv_head`, `query_len` and `kv_len`. In `total` and
/// `output`, `key` is -1.
struct AttentionVariant {
  static constexpr int kMaxParameters = 8;

  std::string source;
  std::vector<VariantParameter> parameters;
  bool softmax = true;  ///< If false, scores are the weights as they are, and there is no `lse`.

  friend bool operator==(const AttentionVariant&, const AttentionVariant&) = default;
};

using VariantArgument = std::variant<TensorView, double, std::int64_t>;

}  // namespace pagewarp
