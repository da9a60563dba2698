// pagewarp/gemm.h through the FFI. python/pagewarp/_gemm.py passes the same arguments.
#include "pagewarp/gemm.h"

#include <cstdint>
#include <utility>

#include "export.h"
#include "gemm/checks.h"
#include "gemm/run.h"
#include "gemm/sources.h"
#include "kernels.h"

namespace pagewarp::bindings {
namespace {

GemmSums read_sums(Arguments& in) {
  return in.flag("fast_sums") ? GemmSums::kFast : GemmSums::kFull;
}

void transpose(TensorView& matrix) {
  if (matrix.rank != 2) return;
  std::swap(matrix.shape[0], matrix.shape[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
}

void drop_first_axis_of_one(TensorView& tensor) {
  if (tensor.rank != 2 || tensor.shape[0] != 1) return;
  transpose(tensor);
  tensor.rank = 1;
}

/// vLLM passes weights as [depth, channels], and the scales of blocks likewise. What belongs to
/// channels may be a row or a column. A view made in Python would cost more than the launch.
void from_vllm_layout(ScaledGemmTensors& tensors) {
  transpose(tensors.weights);
  const bool blocks_of_depth = tensors.a_scales.rank == 2 && tensors.a_scales.shape[1] > 1;
  if (blocks_of_depth || tensors.weight_scales.shape[0] == 1) transpose(tensors.weight_scales);
  drop_first_axis_of_one(tensors.bias);
  drop_first_axis_of_one(tensors.weight_sums);
}

/// If the caller can allocate and a workspace would help, it only returns the bytes to come back
/// with. Otherwise it runs the product and returns 0.
std::int64_t multiply(Arguments& in) {
  const bool can_allocate = in.flag("can_allocate");
  const bool vllm_layout = in.flag("vllm_layout");
  ScaledGemmTensors tensors{.a = in.tensor("a"),
                            .weights = in.tensor("weights"),
                            .a_scales = in.optional_tensor("a_scales"),
                            .weight_scales = in.optional_tensor("weight_scales"),
                            .bias = in.optional_tensor("bias"),
                            .a_zeros = in.optional_tensor("a_zeros"),
                            .weight_sums = in.optional_tensor("weight_sums"),
                            .out = in.tensor("out"),
                            .workspace = in.optional_tensor("workspace")};
  const GemmSums sums = read_sums(in);
  if (vllm_layout) from_vllm_layout(tensors);
  if (can_allocate) {
    const gemm::CheckedGemm call = gemm::check_scaled_gemm(in.check(), tensors, sums);
    const std::size_t bytes = gemm::wanted_workspace_bytes(call.device, call.form, call.problem);
    if (bytes > 0) return static_cast<std::int64_t>(bytes);
  }
  scaled_gemm(tensors, sums, current_stream(tensors.a.device));
  return 0;
}

std::int64_t workspace_bytes(Arguments& /*in*/) {
  return static_cast<std::int64_t>(gemm_workspace_bytes());
}

ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  const TensorView a{.dtype = in.dtype("dtype")};
  const TensorView out{.dtype = in.dtype("out_dtype")};
  const bool block_scales = in.flag("block_scales");
  const GemmSums sums = read_sums(in);
  const int channels = in.integer("channels");
  const int depth = in.integer("depth");
  in.check().dtype("a", a, {DType::kFloat8E4M3, block_scales ? DType::kFloat8E4M3 : DType::kInt8});
  in.check().dtype("out", out, {DType::kFloat16, DType::kBFloat16});
  const gemm::Form form = gemm::scaled_form(a.dtype, out.dtype, block_scales, sums);
  gemm::check_sizes(in.check(), form.type, 1, channels, depth);
  return describe_kernels(gemm::kernel_sources(form, channels, depth, 1, limits));
}

}  // namespace

PW_EXPORT(scaled_gemm, "scaled_gemm", multiply)
PW_EXPORT(gemm_workspace_bytes, "gemm_workspace_bytes", workspace_bytes)
PW_EXPORT(scaled_gemm_kernels, "scaled_gemm.kernels", kernels)

}  // namespace pagewarp::bindings
