#include "attention/check_scale.h"

#include <cstdint>
#include <string>

namespace pagewarp::attn {
namespace {

bool has_one_for_each_token(const TensorView& tensor, const TensorView& data, int head_axis) {
  if (tensor.rank != data.rank - 1) return false;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const bool shared_by_heads = axis == head_axis && tensor.shape[axis] == 1;
    if (tensor.shape[axis] != data.shape[axis] && !shared_by_heads) return false;
  }
  return true;
}

/// The axes of the scale's own tensor.
RowAxes axes_of(const Checker& check, const char* name, const TensorView& tensor,
                const TensorView& data, RowAxes axes) {
  constexpr int kNone = RowAxes::kNone;
  const std::int64_t heads = data.shape[axes.head];
  if (has_one_element(tensor)) return {kNone, kNone, kNone};
  if (tensor.rank == 1 && tensor.shape[0] == heads) return {kNone, kNone, 0};
  if (has_one_for_each_token(tensor, data, axes.head)) return axes;
  TensorView full = data;
  --full.rank;
  check.fail(std::string(name) + " has shape " + shape_string(tensor) +
             "; it must have one element, or be [heads=" + std::to_string(heads) + "], or be " +
             shape_string(full) + " with that many heads or 1");
}

}  // namespace

RowScales check_scale(const Checker& check, const char* name, const Scale& scale,
                      const TensorView& data, RowAxes axes) {
  check.positive(name, scale.value);
  const TensorView& tensor = scale.tensor;
  if (!tensor.given()) return {{}, scale.value};
  const RowAxes own_axes = axes_of(check, name, tensor, data, axes);
  check.dtype(name, tensor, {DType::kFloat32});
  check.on_device(name, tensor, data.device);
  check.elements(name, tensor);
  // A kernel may read a scale that does not vary by token before it knows that there is a token.
  return {is_empty(tensor) ? KvRows{} : rows_of(tensor, own_axes), scale.value};
}

}  // namespace pagewarp::attn
