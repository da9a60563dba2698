// Turns the arguments of a norm, a gate or a quantiser into what the back ends take, or refuses
// them.
#pragma once

#include "core/checks.h"
#include "layers/kernels/problem.h"
#include "pagewarp/layers.h"

namespace pagewarp::layers {

struct Layer {
  Config config;
  Problem problem;
};

/// For a type that an output may have.
Format format_of(DType dtype);

Operation operation_of(Activation activation);

Layer check_norm(const Checker& check, const NormTensors& tensors, const LayerOutput& out,
                 const NormOptions& options);
Layer check_gate(const Checker& check, const TensorView& x, const LayerOutput& out,
                 Activation activation);
Layer check_quantize(const Checker& check, const TensorView& x, const LayerOutput& out);

}  // namespace pagewarp::layers
