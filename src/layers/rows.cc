#include "layers/rows.h"

#include <cstdint>
#include <string>

namespace pagewarp::layers {

attn::HeadRows RowChecker::input(const char* name, const TensorView& tensor) {
  const int bytes = dtype_bytes(tensor.dtype);
  check_.rows(name, tensor, bytes);
  if (is_empty(tensor)) return {};
  const attn::HeadRows rows{static_cast<u8*>(tensor.data),
                            tensor.rank > 1 ? stride_bytes(tensor, 0) : 0,
                            tensor.rank > 2 ? stride_bytes(tensor, 1) : 0};
  const auto offsets = reinterpret_cast<std::uintptr_t>(rows.data) |
                       static_cast<std::uintptr_t>(rows.token_stride | rows.head_stride);
  run_ = lesser(run_, run_dividing(tensor.shape[tensor.rank - 1]));
  while (offsets % run_alignment(run_, bytes) != 0) run_ /= 2;
  return rows;
}

attn::HeadRows RowChecker::output(const char* name, const TensorView& tensor) {
  const attn::HeadRows rows = input(name, tensor);
  check_.distinct_elements(name, tensor);
  return rows;
}

void RowChecker::in_place_or_apart(const char* name, const TensorView& output,
                                   const char* input_name, const TensorView& input) const {
  bool same = output.dtype == input.dtype;
  for (int axis = 0; axis < input.rank; ++axis) {
    same = same && stride_bytes(output, axis) == stride_bytes(input, axis);
  }
  if (!same) check_.apart(name, output, input_name, input);
}

const float* check_output_scale(const Checker& check, const char* name, const Scale& scale,
                                const char* output_name, const TensorView& output) {
  const TensorView& tensor = scale.tensor;
  if (!is_given(scale)) return nullptr;
  if (!output.given() || dtype_bytes(output.dtype) != 1) {
    check.fail(
        std::string(name) + " is given, but " + output_name +
        (output.given() ? std::string(" has dtype ") + dtype_name(output.dtype) : " is not") +
        "; scales are only for quantising");
  }
  check.positive(name, scale.value);
  if (!tensor.given()) return nullptr;
  return static_cast<const float*>(check.one_element(name, tensor, output.device, DType::kFloat32));
}

}  // namespace pagewarp::layers
