// From the tensors of a call to a layer of experts that every back end can trust.
#pragma once

#include <cstddef>

#include "core/checks.h"
#include "gemm/kernels/problem.h"
#include "moe/kernels/problem.h"
#include "moe/workspace.h"
#include "pagewarp/moe.h"

namespace pagewarp::moe {

/// The weights' side of a grouped product.
struct Product {
  gemm::Form form;
  gemm::Problem problem;

  [[nodiscard]] bool quantised() const { return form.weights == gemm::Weights::kBlockScaled; }
};

struct Layer {
  Device device;
  DType dtype;
  Activation activation;
  Sizes sizes;
  Product gate_up;
  Product down;
};

struct Batch {
  Picks picks;
  const float* weights;
  const u8* x;
  i64 x_stride;  ///< In bytes, like the next.
  i64 out_stride;
  u8* out;
  u32* status;
  int tokens;
};

void check_sizes(const Checker& check, i64 tokens, i64 picks, i64 width, i64 inner_width);

/// Of weights that are not packed, for activations of `dtype`.
gemm::Form unpacked_form(DType dtype, bool block_scales);

Layer check_layer(const Checker& check, const Experts& experts, const ExpertTensors& tensors);

/// All but the workspace's size.
Batch check_batch(const Checker& check, const Layer& layer, const ExpertTensors& tensors);

}  // namespace pagewarp::moe
