// NumPy has no bfloat16 of its own, and does not export that of ml_dtypes. It exports the bits.
#include <tvm/ffi/container/tensor.h>

#include "arguments.h"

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

ffi::Tensor view_as_bfloat16(const ffi::Tensor& bits) {
  return ffi::Tensor::FromNDAlloc(Borrow{bits}, bits.shape(), {kDLBfloat, 16, 1}, bits.device());
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(view_as_bfloat16, view_as_bfloat16)

}  // namespace pagewarp::bindings
