#include "gemm/checks.h"

#include <string>

#include "core/element.h"
#include "gemm/choose.h"

namespace pagewarp::gemm {
namespace {

constexpr i64 kMaxOutputs = i64{1} << 40;
constexpr i64 kStrideLimit = i64{1} << 40;

bool is_one_value(const TensorView& tensor) { return tensor.rank <= 2 && has_one_element(tensor); }

bool is_column(const TensorView& tensor, i64 rows) {
  return (tensor.rank == 1 || (tensor.rank == 2 && tensor.shape[1] == 1)) &&
         tensor.shape[0] == rows;
}

/// Checks the small inputs of one product.
struct TermChecker {
  const Checker& check;
  const TensorView& out;
  const TensorView& workspace;

  /// The shape has been checked.
  template <class T>
  Strided<T> strided(const char* name, const TensorView& tensor, DType dtype) const {
    check.dtype(name, tensor, {dtype});
    check.on_device(name, tensor, out.device);
    check.elements(name, tensor);
    check.apart("out", out, name, tensor);
    check.apart("workspace", workspace, name, tensor);
    const auto stride = [&](int axis) {
      return axis < tensor.rank && tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
    };
    return {
        .data = static_cast<const T*>(tensor.data), .stride = stride(0), .depth_stride = stride(1)};
  }

  template <class T>
  Strided<T> exact(const char* name, const TensorView& tensor, DType dtype,
                   std::initializer_list<Axis> axes) const {
    check.shape(name, tensor, axes);
    return strided<T>(name, tensor, dtype);
  }

  template <class T>
  Strided<T> per_channel(const char* name, const TensorView& tensor, DType dtype) const {
    return tensor.given() ? exact<T>(name, tensor, dtype, {{"channels", out.shape[1]}})
                          : Strided<T>{};
  }

  /// `or_else` ends the message for a wrong shape.
  template <class T>
  Strided<T> per_row(const char* name, const TensorView& tensor, DType dtype, Axis rows,
                     const char* or_else = "") const {
    if (!tensor.given()) return {};
    if (!is_one_value(tensor) && !is_column(tensor, rows.size)) {
      check.fail(name + (" has shape " + shape_string(tensor)) + "; it must be one value, [" +
                 rows.name + "=" + std::to_string(rows.size) + "] or [" + rows.name + ", 1]" +
                 or_else);
    }
    return strided<T>(name, tensor, dtype);
  }
};

/// A single block's scales are also those of a token and a tensor, and are read as such.
bool has_block_scales(const ScaledGemmTensors& tensors) {
  const TensorView& scales = tensors.weight_scales;
  return tensors.a.dtype == DType::kFloat8E4M3 && scales.rank == 2 && !is_one_value(scales) &&
         scales.shape[0] == ceil_div<i64>(tensors.weights.shape[0], kScaleBlock) &&
         scales.shape[1] == ceil_div<i64>(tensors.weights.shape[1], kScaleBlock);
}

void check_scales(const TermChecker& terms, const ScaledGemmTensors& tensors, Problem& problem) {
  const Axis tokens{"tokens", problem.tokens};
  if (has_block_scales(tensors)) {
    problem.channel_block_scales =
        terms.strided<float>("weight_scales", tensors.weight_scales, DType::kFloat32);
    problem.token_block_scales =
        terms.exact<float>("a_scales", tensors.a_scales, DType::kFloat32,
                           {tokens, {"blocks of depth", tensors.weight_scales.shape[1]}});
    return;
  }
  problem.channel_scales = terms.per_row<float>(
      "weight_scales", tensors.weight_scales, DType::kFloat32, {"channels", problem.channels},
      ", or for FP8 [ceil(channels / 128), ceil(depth / 128)]");
  problem.token_scales = terms.per_row<float>("a_scales", tensors.a_scales, DType::kFloat32, tokens,
                                              ", unless weight_scales is for blocks too");
}

void check_zeros(const TermChecker& terms, const ScaledGemmTensors& tensors, Problem& problem) {
  if (tensors.a_zeros.given() && !tensors.weight_sums.given()) {
    terms.check.fail(
        "a_zeros is given without weight_sums; it needs the sum of each row of weights");
  }
  if (tensors.weight_sums.given() && tensors.a.dtype != DType::kInt8) {
    terms.check.fail_type("weight_sums is given, and a is FP8; only int8 has zero points");
  }
  problem.token_zeros =
      terms.per_row<int>("a_zeros", tensors.a_zeros, DType::kInt32, {"tokens", problem.tokens});
  problem.channel_sums = terms.per_channel<int>("weight_sums", tensors.weight_sums, DType::kInt32);
}

Operand operand_of(DType dtype) { return dtype == DType::kInt8 ? Operand::kI8 : Operand::kE4M3; }

Problem check_matrices(const Checker& check, const ScaledGemmTensors& tensors) {
  const TensorView& a = tensors.a;
  const TensorView& weights = tensors.weights;
  const TensorView& out = tensors.out;
  check.shape("a", a, {{"tokens"}, {"depth"}});
  check.dtype("a", a, {DType::kFloat8E4M3, DType::kInt8});
  check.tensor("weights", weights, a.device, a.dtype, {{"channels"}, {"depth", a.shape[1]}});
  check_sizes(check, operand_of(a.dtype), a.shape[0], weights.shape[0], a.shape[1]);
  check.tensor("out", out, a.device, {DType::kFloat16, DType::kBFloat16},
               {{"tokens", a.shape[0]}, {"channels", weights.shape[0]}});
  check.apart("out", out, "a", a);
  check.apart("out", out, "weights", weights);
  return {.activations = static_cast<const u8*>(a.data),
          .token_stride = check_matrix_rows(check, "a", a),
          .weights = static_cast<const u8*>(weights.data),
          .channel_stride = check_matrix_rows(check, "weights", weights),
          .out_stride = check_matrix_rows(check, "out", out),
          .out = static_cast<u8*>(out.data),
          .tokens = static_cast<int>(a.shape[0]),
          .channels = static_cast<int>(weights.shape[0]),
          .depth = static_cast<int>(a.shape[1]),
          .experts = 1};
}

}  // namespace

i64 check_matrix_rows(const Checker& check, const char* name, const TensorView& matrix) {
  check.rows(name, matrix, 16);
  const int bytes = dtype_bytes(matrix.dtype);
  if (matrix.shape[0] == 1 || is_empty(matrix)) return matrix.shape[1] * bytes;
  if (matrix.strides[0] < matrix.shape[1] || matrix.strides[0] >= kStrideLimit / bytes) {
    check.fail(name + (" has rows of " + std::to_string(matrix.shape[1])) + " with stride " +
               std::to_string(matrix.strides[0]) +
               "; they must not overlap, and must be under 2^40 bytes apart");
  }
  return matrix.strides[0] * bytes;
}

void check_sizes(const Checker& check, Operand type, i64 tokens, i64 channels, i64 depth) {
  check.range("the number of tokens", tokens, 0, kMaxTokens);
  check.range("the number of channels", channels, 0, kMaxChannels);
  check.range("tokens * channels", tokens * channels, 0, kMaxOutputs);
  const int least_depth = 16 / operand_bytes(type);
  check.range("the depth", depth, least_depth, type == Operand::kI8 ? kMaxInt8Depth : kMaxDepth);
  check.multiple("the number of channels", channels, 8);
  check.multiple("the depth", depth, least_depth);
}

Form scaled_form(DType dtype, DType out_dtype, bool block_scales, GemmSums sums) {
  return {.weights = block_scales ? Weights::kBlockScaled : Weights::kPlain,
          .type = operand_of(dtype),
          .out_type = pagewarp::element_of(out_dtype),
          .fast_sums = sums == GemmSums::kFast && dtype != DType::kInt8 && !block_scales};
}

CheckedGemm check_scaled_gemm(const Checker& check, const ScaledGemmTensors& tensors,
                              GemmSums sums) {
  check.range("sums", static_cast<int>(sums), 0, static_cast<int>(GemmSums::kFast));
  Problem problem = check_matrices(check, tensors);
  const TermChecker terms{check, tensors.out, tensors.workspace};
  check_scales(terms, tensors, problem);
  check_zeros(terms, tensors, problem);
  problem.bias = terms.per_channel<u16>("bias", tensors.bias, tensors.out.dtype);
  const std::size_t workspace_bytes = check.workspace(tensors.workspace, tensors.a.device, 0);
  check.apart("workspace", tensors.workspace, "a", tensors.a);
  check.apart("workspace", tensors.workspace, "weights", tensors.weights);
  check.apart("workspace", tensors.workspace, "out", tensors.out);
  return {.device = tensors.a.device,
          .form = scaled_form(tensors.a.dtype, tensors.out.dtype, has_block_scales(tensors), sums),
          .problem = problem,
          .workspace = tensors.workspace.data,
          .workspace_bytes = workspace_bytes};
}

}  // namespace pagewarp::gemm
