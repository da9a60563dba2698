#include "layers/checks.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>

#include "core/element.h"
#include "layers/rows.h"

namespace pagewarp::layers {
namespace {

/// Builds a Layer from `x` and then from each other argument.
class LayerChecker {
 public:
  LayerChecker(const Checker& check, Operation operation, const TensorView& x)
      : check_(check), rows_(check), x_(x) {
    config_.operation = operation;
    if (x.rank != 2 && x.rank != 3) {
      check.fail("x " + (x.given() ? "has shape " + shape_string(x) : "is not given") +
                 "; it must be [tokens, width] or [tokens, heads, width]");
    }
    check.dtype("x", x, {DType::kFloat16, DType::kBFloat16, DType::kFloat32});
    config_.type = config_.weight_type = element_of(x.dtype);
    check_sizes();
    problem_.x = rows_.input("x", x);
    if (config_.is_gate() && problem_.rows > 0) {
      problem_.second = problem_.x;
      problem_.second.data += i64{config_.width} * dtype_bytes(x.dtype);
    }
  }

  void residual(const TensorView& residual) {
    if (!residual.given()) return;
    like_x("residual", residual, x_.dtype);
    check_.apart("residual", residual, "x", x_);
    config_.residual = true;
    problem_.second = rows_.output("residual", residual);
  }

  void weights(const TensorView& weight, const TensorView& bias) {
    if (!weight.given()) {
      if (bias.given()) check_.fail("bias is given, but weight is not; a bias needs a weight");
      return;
    }
    if (weight.dtype != x_.dtype) check_.dtype("weight", weight, {x_.dtype, DType::kFloat32});
    const bool per_head = x_.rank == 3 && weight.rank == 2;
    config_.weight_type = element_of(weight.dtype);
    config_.weights = bias.given() ? 2 : 1;
    problem_.weight = parameter("weight", weight, weight.dtype, per_head);
    if (bias.given()) problem_.bias = parameter("bias", bias, weight.dtype, per_head);
  }

  Layer finish(const LayerOutput& out) {
    const TensorView& values = out.values;
    like_x("out", values, values.dtype);
    config_.operation == Operation::kCopy
        ? check_.dtype("out", values, {DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kInt8})
        : check_.dtype("out", values,
                       {x_.dtype, DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kInt8});
    config_.format = format_of(values.dtype);
    problem_.out = rows_.output("out", values);
    rows_.in_place_or_apart("out", values, "x", x_);
    const float* given = check_output_scale(check_, "scale", out.scale, "out", values);
    problem_.scales.data = reinterpret_cast<u8*>(const_cast<float*>(given));
    problem_.scale = out.scale.value;
    problem_.power_of_two = out.power_of_two_scales;
    if (out.scales.given()) {
      computed_scales(out);
    } else if (out.power_of_two_scales) {
      check_.fail(
          "power_of_two_scales is set, but scales is not given; it only rounds computed scales");
    }
    config_.run = rows_.run();
    return {config_, problem_};
  }

 private:
  void check_sizes() {
    const std::int64_t columns = x_.shape[x_.rank - 1];
    const int halves = config_.is_gate() ? 2 : 1;
    check_.range("the width of x", columns, halves, kMaxWidth);
    if (columns % halves != 0) {
      check_.fail("x has shape " + shape_string(x_) + "; its width must be even");
    }
    const std::int64_t most_rows = std::min<i64>(kMaxRows, kMaxElements / columns);
    heads_ = x_.rank == 3 ? x_.shape[1] : 1;
    check_.range("the head count of x", heads_, 0, most_rows);
    const std::int64_t divisor = std::max<std::int64_t>(heads_, 1);
    check_.range("the token count of x", x_.shape[0], 0, most_rows / divisor);
    config_.width = static_cast<int>(columns / halves);
    problem_.rows = static_cast<int>(x_.shape[0] * heads_);
    problem_.heads = Divisor::of(static_cast<int>(divisor));
  }

  void like_x(const char* name, const TensorView& tensor, DType dtype) const {
    const Axis tokens{"tokens", x_.shape[0]};
    const Axis width{"width", config_.width};
    x_.rank == 3 ? check_.tensor(name, tensor, x_.device, dtype, {tokens, {"heads", heads_}, width})
                 : check_.tensor(name, tensor, x_.device, dtype, {tokens, width});
  }

  attn::HeadRows parameter(const char* name, const TensorView& tensor, DType dtype, bool per_head) {
    const Axis width{"width", config_.width};
    per_head ? check_.tensor(name, tensor, x_.device, dtype, {{"heads", heads_}, width})
             : check_.tensor(name, tensor, x_.device, dtype, {width});
    const attn::HeadRows rows = rows_.input(name, tensor);
    return {rows.data, 0, rows.token_stride};
  }

  [[nodiscard]] Scaling scaling_of(const TensorView& scales) const {
    const bool may_be_whole = config_.operation == Operation::kCopy;
    if (scales.rank == 0 && may_be_whole) return Scaling::kTensor;
    const int last = x_.rank - 1;
    const int groups = ceil_div(config_.width, kGroupColumns);
    if ((scales.rank == last || scales.rank == x_.rank) &&
        std::equal(x_.shape.begin(), x_.shape.begin() + last, scales.shape.begin())) {
      if (scales.rank == last || scales.shape[last] == 1) return Scaling::kRow;
      if (scales.shape[last] == groups) return Scaling::kGroup;
    }
    TensorView wanted = x_;
    wanted.shape[last] = groups;
    const std::string of_groups = shape_string(wanted);
    wanted.rank = last;
    check_.fail("scales has shape " + shape_string(scales) + "; it must be " +
                (may_be_whole ? "[] for the tensor, " : "") + shape_string(wanted) +
                " for rows, or " + of_groups + " for groups of 128 columns");
  }

  void computed_scales(const LayerOutput& out) {
    const TensorView& scales = out.scales;
    if (config_.format == Format::kPlain) {
      check_.fail(std::string("scales is given, but out has dtype ") + dtype_name(x_.dtype) +
                  "; scales are only for quantising");
    }
    if (is_given(out.scale)) {
      check_.fail("scale and scales are both given; a scale is either given or computed");
    }
    config_.scaling = scaling_of(scales);
    check_.dtype("scales", scales, {DType::kFloat32});
    check_.on_device("scales", scales, x_.device);
    check_.elements("scales", scales);
    check_.distinct_elements("scales", scales);
    check_.apart("scales", scales, "x", x_);
    check_.apart("scales", scales, "out", out.values);
    problem_.scales.data = static_cast<u8*>(scales.data);
    if (config_.scaling == Scaling::kTensor) return;
    problem_.scales.token_stride = stride_bytes(scales, 0);
    if (x_.rank == 3) problem_.scales.head_stride = stride_bytes(scales, 1);
    if (scales.rank == x_.rank) problem_.group_stride = stride_bytes(scales, x_.rank - 1);
  }

  const Checker& check_;
  RowChecker rows_;
  const TensorView& x_;
  std::int64_t heads_ = 1;
  Config config_{};
  Problem problem_{};
};

void check_options(const Checker& check, const NormTensors& tensors, const NormOptions& options) {
  check.range("kind", static_cast<int>(options.kind), 0, static_cast<int>(NormKind::kLayer));
  if (!std::isfinite(options.eps) || options.eps < 0) {
    check.fail("eps is " + number_string(options.eps) + "; it must be finite and at least 0");
  }
  if (!std::isfinite(options.weight_offset) ||
      (options.weight_offset != 0 && !tensors.weight.given())) {
    check.fail("weight_offset is " + number_string(options.weight_offset) +
               "; it must be finite, and 0 if there is no weight");
  }
}

}  // namespace

Format format_of(DType dtype) {
  if (dtype == DType::kFloat8E4M3) return Format::kE4M3;
  if (dtype == DType::kFloat8E5M2) return Format::kE5M2;
  return dtype == DType::kInt8 ? Format::kInt8 : Format::kPlain;
}

Operation operation_of(Activation activation) {
  if (activation == Activation::kSilu) return Operation::kSilu;
  return activation == Activation::kGelu ? Operation::kGelu : Operation::kGeluTanh;
}

Layer check_norm(const Checker& check, const NormTensors& tensors, const LayerOutput& out,
                 const NormOptions& options) {
  check_options(check, tensors, options);
  LayerChecker checker(check,
                       options.kind == NormKind::kRms ? Operation::kRmsNorm : Operation::kLayerNorm,
                       tensors.x);
  checker.residual(tensors.residual);
  checker.weights(tensors.weight, tensors.bias);
  Layer layer = checker.finish(out);
  check.apart("out", out.values, "residual", tensors.residual);
  check.apart("out", out.values, "weight", tensors.weight);
  check.apart("out", out.values, "bias", tensors.bias);
  layer.problem.eps = options.eps;
  layer.problem.weight_offset = options.weight_offset;
  return layer;
}

Layer check_gate(const Checker& check, const TensorView& x, const LayerOutput& out,
                 Activation activation) {
  check.range("activation", static_cast<int>(activation), 0,
              static_cast<int>(Activation::kGeluTanh));
  return LayerChecker(check, operation_of(activation), x).finish(out);
}

Layer check_quantize(const Checker& check, const TensorView& x, const LayerOutput& out) {
  return LayerChecker(check, Operation::kCopy, x).finish(out);
}

}  // namespace pagewarp::layers
