#include "moe/checks.h"

#include <string>
#include <utility>

#include "core/element.h"
#include "gemm/checks.h"
#include "gemm/choose.h"
#include "packed/product.h"

namespace pagewarp::moe {
namespace {

static_assert(kBadIdStatus == kStatusBadExpertId);

constexpr i64 kStrideLimit = i64{1} << 40;

/// Checks one of the two sets of matrices.
struct WeightChecker {
  const Checker& check;
  const char* name;
  const char* scales_name;
  const ExpertWeights& weights;
  const TensorView& x;

  [[nodiscard]] Product product() const {
    const bool is_packed = weights.packed.data.given();
    if (is_packed && weights.values.given()) {
      check.fail(name + std::string(" has both values and packed weights; it must have one"));
    }
    const bool is_fp8 = weights.values.given() && weights.values.dtype == DType::kFloat8E4M3;
    if (weights.scales.given() != is_fp8) {
      check.fail(scales_name + std::string(is_fp8 ? " is missing" : " is given") +
                 "; FP8 weights need scales, and no others take them");
    }
    Product product = is_packed ? packed() : unpacked();
    if (is_fp8) product.problem.channel_block_scales = scales(product.problem);
    return product;
  }

  [[nodiscard]] Product packed() const {
    const PackedInfo& info = weights.packed.info;
    packed::check_weights(check, name, weights.packed, x.device);
    if (info.experts == 0 || (info.kind != PackedKind::kInt4 && info.kind != PackedKind::kInt8)) {
      check.fail(name + std::string(" is sparse, or has no axis of experts; packed weights must "
                                    "be dense, and have one"));
    }
    if (info.dtype != x.dtype) {
      check.fail_type(name + std::string(" is packed for ") + dtype_name(info.dtype) +
                      "; it must be for the type of x, " + dtype_name(x.dtype));
    }
    return {packed::form_of(info, element_of(x.dtype)), packed::problem_of(weights.packed)};
  }

  [[nodiscard]] Product unpacked() const {
    const TensorView& values = weights.values;
    check.tensor(name, values, x.device, {x.dtype, DType::kFloat8E4M3},
                 {{"experts"}, {"channels"}, {"depth"}});
    if (const i64 experts = values.shape[0]; experts < 1 || experts > kMaxExperts) {
      check.range((std::string("the number of experts in ") + name).c_str(), experts, 1,
                  kMaxExperts);
    }
    const gemm::Form form = unpacked_form(x.dtype, values.dtype != x.dtype);
    gemm::check_sizes(check, form.type, 0, values.shape[1], values.shape[2]);
    check.rows(name, values, 16);
    check.distinct_elements(name, values);
    return {form,
            {.weights = static_cast<const u8*>(values.data),
             .channel_stride = checked_stride(1),
             .expert_stride = checked_stride(0),
             .channels = static_cast<int>(values.shape[1]),
             .depth = static_cast<int>(values.shape[2]),
             .experts = static_cast<int>(values.shape[0])}};
  }

  [[nodiscard]] i64 checked_stride(int axis) const {
    const TensorView& values = weights.values;
    if (values.shape[axis] <= 1) return 0;
    const int bytes = dtype_bytes(values.dtype);
    check.range("a stride of the weights", values.strides[axis], 0, (kStrideLimit / bytes) - 1);
    return values.strides[axis] * bytes;
  }

  [[nodiscard]] gemm::Strided<float> scales(const gemm::Problem& problem) const {
    const TensorView& scales = weights.scales;
    check.tensor(scales_name, scales, x.device, DType::kFloat32,
                 {{"experts", problem.experts},
                  {"blocks of channels", ceil_div(problem.channels, gemm::kScaleBlock)},
                  {"blocks of depth", ceil_div(problem.depth, gemm::kScaleBlock)}});
    check.elements(scales_name, scales);
    const auto stride = [&](int axis) { return scales.shape[axis] > 1 ? scales.strides[axis] : 0; };
    return {static_cast<const float*>(scales.data), stride(0), stride(1), stride(2)};
  }
};

void require_shape(const Checker& check, const char* name, const gemm::Problem& problem,
                   std::initializer_list<Axis> axes) {
  check.shape(name, {.rank = 3, .shape = {problem.experts, problem.channels, problem.depth}}, axes);
}

Picks check_picks(const Checker& check, const Layer& layer, const ExpertTensors& tensors) {
  const TensorView& map = tensors.expert_map;
  check.dtype("ids", tensors.ids, {DType::kInt32, DType::kInt64});
  check.on_device("ids", tensors.ids, layer.device);
  check.contiguous("ids", tensors.ids);
  const int experts = layer.down.problem.experts;
  if (map.given()) {
    check.tensor("expert_map", map, layer.device, DType::kInt32, {{"ids"}});
    check.range("the size of expert_map", check.contiguous("expert_map", map), 1, 1 << 24);
  }
  return {.ids = static_cast<const u8*>(tensors.ids.data),
          .expert_map = static_cast<const int*>(map.data),
          .known_ids = map.given() ? static_cast<int>(map.shape[0]) : experts,
          .experts = experts,
          .wide_ids = tensors.ids.dtype == DType::kInt64};
}

void check_apart(const Checker& check, const Experts& experts, const ExpertTensors& tensors) {
  check.apart({{"workspace", tensors.workspace}, {"out", tensors.out}},
              {{"gate_up", experts.gate_up.values},
               {"gate_up", experts.gate_up.packed.data},
               {"gate_up_scales", experts.gate_up.scales},
               {"down", experts.down.values},
               {"down", experts.down.packed.data},
               {"down_scales", experts.down.scales},
               {"ids", tensors.ids},
               {"weights", tensors.weights},
               {"expert_map", tensors.expert_map},
               {"status", tensors.status}});
  check.apart("workspace", tensors.workspace, "x", tensors.x);
}

}  // namespace

void check_sizes(const Checker& check, i64 tokens, i64 picks, i64 width, i64 inner_width) {
  check.range("the number of tokens", tokens, 0, gemm::kMaxTokens);
  check.range("the number of picks", picks, 1, kMaxPicks);
  for (const auto& [name, size] :
       {std::pair{"the width", width}, {"the inner width", inner_width}}) {
    check.range(name, size, 8, kMaxWidth);
    check.multiple(name, size, 8);
  }
}

gemm::Form unpacked_form(DType dtype, bool block_scales) {
  const Element type = element_of(dtype);
  return {.weights = block_scales ? gemm::Weights::kBlockScaled : gemm::Weights::kPlain,
          .type = block_scales ? gemm::Operand::kE4M3 : static_cast<gemm::Operand>(type),
          .out_type = type,
          .grouped = true};
}

Layer check_layer(const Checker& check, const Experts& experts, const ExpertTensors& tensors) {
  const TensorView& x = tensors.x;
  check.range("activation", static_cast<int>(experts.activation), 0,
              static_cast<int>(Activation::kGeluTanh));
  check.shape("x", x, {{"tokens"}, {"width"}});
  check.dtype("x", x, {DType::kFloat16, DType::kBFloat16});
  check.shape("ids", tensors.ids, {{"tokens", x.shape[0]}, {"picks"}});
  const Product gate_up =
      WeightChecker{check, "gate_up", "gate_up_scales", experts.gate_up, x}.product();
  const Product down = WeightChecker{check, "down", "down_scales", experts.down, x}.product();
  const int inner_width = down.problem.depth;
  check_sizes(check, x.shape[0], tensors.ids.shape[1], x.shape[1], inner_width);
  require_shape(check, "down", down.problem, {{"experts"}, {"width", x.shape[1]}, {"inner width"}});
  require_shape(check, "gate_up", gate_up.problem,
                {{"experts", down.problem.experts},
                 {"2 * inner width", i64{2} * inner_width},
                 {"width", x.shape[1]}});
  check_apart(check, experts, tensors);
  return {.device = x.device,
          .dtype = x.dtype,
          .activation = experts.activation,
          .sizes = {static_cast<int>(tensors.ids.shape[1]), down.problem.channels, inner_width},
          .gate_up = gate_up,
          .down = down};
}

Batch check_batch(const Checker& check, const Layer& layer, const ExpertTensors& tensors) {
  const Axis tokens{"tokens", tensors.x.shape[0]};
  check.tensor("weights", tensors.weights, layer.device, DType::kFloat32,
               {tokens, {"picks", layer.sizes.picks}});
  check.contiguous("weights", tensors.weights);
  check.tensor("out", tensors.out, layer.device, layer.dtype,
               {tokens, {"width", layer.sizes.width}});
  const Batch batch{.picks = check_picks(check, layer, tensors),
                    .weights = static_cast<const float*>(tensors.weights.data),
                    .x = static_cast<const u8*>(tensors.x.data),
                    .x_stride = gemm::check_matrix_rows(check, "x", tensors.x),
                    .out_stride = gemm::check_matrix_rows(check, "out", tensors.out),
                    .out = static_cast<u8*>(tensors.out.data),
                    .status = check.status(tensors.status, layer.device),
                    .tokens = static_cast<int>(tokens.size)};
  if (batch.out_stride != batch.x_stride) check.apart("out", tensors.out, "x", tensors.x);
  return batch;
}

}  // namespace pagewarp::moe
