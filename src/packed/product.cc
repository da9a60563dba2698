#include "packed/product.h"

#include <algorithm>

#include "core/element.h"
#include "packed/header.h"

namespace pagewarp::packed {

void check_weights(const Checker& check, const char* name, const PackedWeights& weights,
                   Device device) {
  check_info(check, weights.info);
  check.tensor(name, weights.data, device, DType::kUInt8, {{"bytes", weights.info.bytes}});
  check.rows(name, weights.data, 16);
}

gemm::Form form_of(const PackedInfo& info, Element out_type) {
  return {.weights = record_layout(info).weights,
          .type = static_cast<gemm::Operand>(element_of(info.dtype)),
          .out_type = out_type,
          .fast_sums = false,
          .group = info.group,
          .zero_points = info.zero_points,
          .grouped = info.experts != 0};
}

gemm::Problem problem_of(const PackedWeights& weights) {
  const PackedInfo& info = weights.info;
  gemm::Problem problem{};
  problem.weights = static_cast<const u8*>(weights.data.data) + kPackedHeaderBytes;
  problem.expert_stride = expert_bytes(info);
  problem.channels = info.channels;
  problem.depth = stored_depth(info);
  problem.experts = std::max(info.experts, 1);
  if (info.kind == PackedKind::kSparseFp8) {
    problem.channel_scales = {
        .data = reinterpret_cast<const float*>(problem.weights + problem.expert_stride),
        .stride = 1};
  }
  return problem;
}

const int* order_of(const PackedWeights& weights) {
  return reinterpret_cast<const int*>(static_cast<const u8*>(weights.data.data) +
                                      order_offset(weights.info));
}

}  // namespace pagewarp::packed
