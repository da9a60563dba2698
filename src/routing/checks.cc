#include "routing/checks.h"

#include <cmath>
#include <string>

#include "core/element.h"

namespace pagewarp::routing {
namespace {

Element float_type(const Checker& check, const char* name, const TensorView& tensor) {
  check.dtype(name, tensor, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  return element_of(tensor.dtype);
}

Rows check_rows(const Checker& check, const char* name, const TensorView& tensor, Device device) {
  check.on_device(name, tensor, device);
  check.rows(name, tensor, dtype_bytes(tensor.dtype));
  return {static_cast<u8*>(tensor.data), stride_bytes(tensor, 0)};
}

Rows check_output(const Checker& check, const char* name, const TensorView& output,
                  const RoutingTensors& tensors) {
  const Rows rows = check_rows(check, name, output, tensors.logits.device);
  check.distinct_elements(name, output);
  check.apart(name, output, "logits", tensors.logits);
  check.apart(name, output, "bias", tensors.bias);
  return rows;
}

}  // namespace

Config check_config(const Checker& check, const RoutingTensors& tensors, i64 experts,
                    const RoutingOptions& options) {
  check.range("scoring", static_cast<int>(options.scoring), 0,
              static_cast<int>(Scoring::kIdentity));
  check.range("the number of experts", experts, 1, kMaxExperts);
  check.range("groups", options.groups, 1, kMaxGroups);
  if (experts % options.groups != 0) {
    check.fail("groups is " + std::to_string(options.groups) + "; it must divide the " +
               std::to_string(experts) + " experts");
  }
  const bool biased = tensors.bias.given();
  return {.type = float_type(check, "logits", tensors.logits),
          .function = static_cast<Function>(options.scoring),
          .experts = static_cast<int>(experts),
          .groups = options.groups,
          .biased = biased,
          .bias_type = biased ? float_type(check, "bias", tensors.bias) : Element::kF32,
          .weight_type = float_type(check, "weights", tensors.weights)};
}

Routing check_routing(const Checker& check, const RoutingTensors& tensors,
                      const RoutingOptions& options) {
  const auto& [logits, bias, ids, weights] = tensors;
  check.shape("logits", logits, {{"tokens"}, {"experts"}});
  check.range("the number of tokens", logits.shape[0], 0, kMaxTokens);
  check.range("the number of experts in logits", logits.shape[1], 1, kMaxExperts);
  const Config config = check_config(check, tensors, logits.shape[1], options);
  check.range("kept_groups", options.kept_groups, 1, options.groups);
  if (!std::isfinite(options.scale)) {
    check.fail("scale is " + number_string(options.scale) + "; it must be finite");
  }
  check.shape("ids", ids, {{"tokens", logits.shape[0]}, {"picks"}});
  check.dtype("ids", ids, {DType::kInt32, DType::kUInt32, DType::kInt64});
  check.range("picks", ids.shape[1], 1,
              lesser(kMaxPicks, options.kept_groups * config.group_size()));
  check.shape("weights", weights, {{"tokens", ids.shape[0]}, {"picks", ids.shape[1]}});
  check.apart("weights", weights, "ids", ids);
  if (config.biased) {
    check.tensor("bias", bias, logits.device, bias.dtype, {{"experts", config.experts}});
    check.contiguous("bias", bias);
  }
  return {logits.device,
          config,
          {.logits = check_rows(check, "logits", logits, logits.device),
           .ids = check_output(check, "ids", ids, tensors),
           .weights = check_output(check, "weights", weights, tensors),
           .bias = static_cast<const u8*>(bias.data),
           .places = nullptr,
           .tokens = static_cast<int>(ids.shape[0]),
           .picks = static_cast<int>(ids.shape[1]),
           .kept_groups = options.kept_groups,
           .scale = options.scale,
           .renormalize = options.renormalize,
           .wide_ids = ids.dtype == DType::kInt64}};
}

}  // namespace pagewarp::routing
