#include "pagewarp/tensor.h"

#include <algorithm>
#include <string>

#include "core/checks.h"

namespace pagewarp {

TensorView TensorView::contiguous(const void* data, DType dtype, Device device,
                                  std::initializer_list<std::int64_t> shape) {
  const Checker check{"TensorView::contiguous"};
  check.range("the rank of shape", std::ssize(shape), 0, kMaxRank);
  // Inputs and outputs share one view type; only outputs are ever written.
  TensorView view{.data = const_cast<void*>(data),
                  .dtype = dtype,
                  .device = device,
                  .rank = static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    if (view.shape[axis] < 0 || __builtin_mul_overflow(stride, view.shape[axis], &stride)) {
      check.fail("shape is " + shape_string(view) +
                 "; sizes must be 0 or more, and their product must fit in 63 bits");
    }
  }
  return view;
}

}  // namespace pagewarp
