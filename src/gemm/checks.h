// From the tensors of a call to a product that every back end can trust.
#pragma once

#include <cstddef>

#include "core/checks.h"
#include "gemm/kernels/problem.h"
#include "pagewarp/gemm.h"

namespace pagewarp::gemm {

constexpr int kMaxDepth = 1 << 20;
constexpr int kMaxInt8Depth = 1 << 16;  ///< So that a sum fits an int, with any INT8 zero point.

struct CheckedGemm {
  Device device;
  Form form;
  Problem problem;
  void* workspace;
  std::size_t workspace_bytes;
};

/// The rows of a matrix are aligned and apart, as TMA needs. Returns their stride in bytes.
i64 check_matrix_rows(const Checker& check, const char* name, const TensorView& matrix);

/// The limits on the sizes of a product.
void check_sizes(const Checker& check, Operand type, i64 tokens, i64 channels, i64 depth);

/// `dtype` is kFloat8E4M3 or kInt8.
Form scaled_form(DType dtype, DType out_dtype, bool block_scales, GemmSums sums);

CheckedGemm check_scaled_gemm(const Checker& check, const ScaledGemmTensors& tensors,
                              GemmSums sums);

}  // namespace pagewarp::gemm
