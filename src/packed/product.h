// From packed weights to their side of a product.
#pragma once

#include "core/checks.h"
#include "gemm/kernels/problem.h"
#include "pagewarp/packed.h"

namespace pagewarp::packed {

/// The description is sound, and the data is of its size and on this device.
void check_weights(const Checker& check, const char* name, const PackedWeights& weights,
                   Device device);

/// It is grouped if the weights have experts.
gemm::Form form_of(const PackedInfo& info, Element out_type);

/// Has the weights, their strides, and `channels`, `depth` and `experts`. With act-order the depth
/// is the sorted one, and the activations must be gathered first. Experts never have act-order.
gemm::Problem problem_of(const PackedWeights& weights);

/// `sorted_depth` entries, on the weights' device. They are not checked.
const int* order_of(const PackedWeights& weights);

}  // namespace pagewarp::packed
