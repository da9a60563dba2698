// The workspace holds any gathered activations, then any partial sums.
#include "packed/packed_gemm.h"

#include <string>

#include "core/element.h"
#include "gemm/checks.h"
#include "gemm/choose.h"
#include "gemm/run.h"
#include "packed/gather.h"
#include "packed/header.h"
#include "packed/product.h"

namespace pagewarp {
namespace packed {
namespace {

constexpr Checker kCheck("packed_gemm");
constexpr i64 kMostGathered = i64{1} << 38;

void check_sizes(const PackedInfo& info, i64 tokens) {
  if (info.experts != 0) {
    kCheck.fail("weights has " + std::to_string(info.experts) +
                " experts; it must be a single matrix");
  }
  gemm::check_sizes(kCheck, form_of(info, Element::kBF16).type, tokens, info.channels,
                    stored_depth(info));
  kCheck.range("with act-order, tokens * depth", tokens * info.sorted_depth, 0, kMostGathered);
}

std::size_t gathered_bytes(const PackedInfo& info, int tokens) {
  return sizeof(u16) * tokens * info.sorted_depth;
}

/// An optional input of one axis, whose shape has been checked.
template <class T>
gemm::Strided<T> vector_of(const char* name, const TensorView& tensor, DType dtype,
                           const PackedGemmTensors& tensors) {
  kCheck.dtype(name, tensor, {dtype});
  kCheck.on_device(name, tensor, tensors.out.device);
  kCheck.elements(name, tensor);
  return {.data = static_cast<const T*>(tensor.data),
          .stride = tensor.rank > 0 && tensor.shape[0] > 1 ? tensor.strides[0] : 0};
}

gemm::Strided<float> token_scales_of(const PackedGemmTensors& tensors) {
  const TensorView& scales = tensors.a_scales;
  if (tensors.a.dtype != DType::kFloat8E4M3) {
    kCheck.fail("a_scales is given; only FP8 activations have them");
  }
  const i64 tokens = tensors.out.shape[0];
  const i64 rows = scales.rank == 0 ? 1 : scales.shape[0];
  if (scales.rank > 2 || (scales.rank == 2 && scales.shape[1] != 1) ||
      (rows != 1 && rows != tokens)) {
    kCheck.fail("a_scales has shape " + shape_string(scales) +
                "; it must be one value, [tokens=" + std::to_string(tokens) + "] or [tokens, 1]");
  }
  return vector_of<float>("a_scales", scales, DType::kFloat32, tensors);
}

gemm::Problem check_call(const PackedWeights& weights, const PackedGemmTensors& tensors) {
  const PackedInfo& info = weights.info;
  const TensorView& a = tensors.a;
  const TensorView& out = tensors.out;
  check_weights(kCheck, "weights", weights, a.device);
  kCheck.tensor("a", a, a.device, info.dtype, {{"tokens"}, {"depth", info.depth}});
  check_sizes(info, a.shape[0]);
  const bool fp8 = info.dtype == DType::kFloat8E4M3;
  kCheck.tensor("out", out, a.device, fp8 ? out.dtype : info.dtype,
                {{"tokens", a.shape[0]}, {"channels", info.channels}});
  kCheck.dtype("out", out, {DType::kFloat16, DType::kBFloat16});

  gemm::Problem problem = problem_of(weights);
  problem.activations = static_cast<const u8*>(a.data);
  problem.token_stride = gemm::check_matrix_rows(kCheck, "a", a);
  problem.out = static_cast<u8*>(out.data);
  problem.out_stride = gemm::check_matrix_rows(kCheck, "out", out);
  problem.tokens = static_cast<int>(a.shape[0]);
  if (tensors.a_scales.given()) problem.token_scales = token_scales_of(tensors);
  if (tensors.bias.given()) {
    kCheck.shape("bias", tensors.bias, {{"channels", info.channels}});
    problem.bias = vector_of<u16>("bias", tensors.bias, out.dtype, tensors);
  }
  kCheck.apart({{"workspace", tensors.workspace}, {"out", out}}, {{"a", a},
                                                                  {"weights", weights.data},
                                                                  {"a_scales", tensors.a_scales},
                                                                  {"bias", tensors.bias}});
  return problem;
}

std::size_t wanted_bytes(const PackedInfo& info, int tokens, Device device) {
  const gemm::Problem sizes{
      .tokens = tokens, .channels = info.channels, .depth = stored_depth(info), .experts = 1};
  return gathered_bytes(info, tokens) +
         gemm::wanted_workspace_bytes(device, form_of(info, Element::kBF16), sizes);
}

}  // namespace

std::size_t wanted_workspace_bytes(const PackedWeights& weights, const PackedGemmTensors& tensors) {
  return wanted_bytes(weights.info, check_call(weights, tensors).tokens, tensors.out.device);
}

}  // namespace packed

std::size_t packed_gemm_workspace_bytes(const PackedInfo& info, int tokens) {
  packed::check_info(packed::kCheck, info);
  packed::check_sizes(info, tokens);
  return packed::gathered_bytes(info, tokens) + gemm::kMostWorkspaceBytes;
}

void packed_gemm(const PackedWeights& weights, const PackedGemmTensors& tensors, Stream stream) {
  using packed::kCheck;
  gemm::Problem problem = packed::check_call(weights, tensors);
  const Device device = tensors.a.device;
  const std::size_t gathered = packed::gathered_bytes(weights.info, problem.tokens);
  const std::size_t bytes = kCheck.workspace(tensors.workspace, device, gathered);
  auto* const workspace = static_cast<u8*>(tensors.workspace.data);
  if (gathered != 0) {
    packed::gather_columns(device,
                           {.activations = reinterpret_cast<const u16*>(problem.activations),
                            .token_stride = problem.token_stride / 2,
                            .order = packed::order_of(weights),
                            .out = reinterpret_cast<u16*>(workspace),
                            .tokens = problem.tokens,
                            .depth = weights.info.depth,
                            .sorted_depth = problem.depth},
                           stream);
    problem.activations = workspace;
    problem.token_stride = i64{2} * problem.depth;
  }
  gemm::run(device, packed::form_of(weights.info, element_of(tensors.out.dtype)), problem,
            workspace + gathered, bytes - gathered, stream);
}

}  // namespace pagewarp
