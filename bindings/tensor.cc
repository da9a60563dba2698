// NumPy has no bfloat16 or FP8 of its own, and does not export those of ml_dtypes, only their bits.
#include <tvm/ffi/cast.h>
#include <tvm/ffi/container/tensor.h>

#include "export.h"

namespace pagewarp::bindings {
namespace {

/// Lends the memory of a tensor, and keeps that tensor alive.
struct Borrow {
  ffi::Tensor owner;

  void AllocData(DLTensor* view) const {
    view->data = owner.data_ptr();
    view->byte_offset = owner.byte_offset();
    for (int axis = 0; axis < view->ndim; ++axis) view->strides[axis] = owner.stride(axis);
  }
  static void FreeData(DLTensor* /*view*/) {}
};

/// The new type has the size of the old one.
ffi::Tensor view_as(Arguments& in) {
  const auto bits = ffi::GetRef<ffi::Tensor>(&in.object<ffi::TensorObj>("bits", "a tensor"));
  const DLDataType type = dlpack_type(in.dtype("dtype"));
  return ffi::Tensor::FromNDAlloc(Borrow{bits}, bits.shape(), type, bits.device());
}

}  // namespace

PW_EXPORT(view_as, "view", view_as)

}  // namespace pagewarp::bindings
