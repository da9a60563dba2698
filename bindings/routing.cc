// `route_tokens` through the FFI. python/pagewarp/_moe.py passes the same arguments.
#include <array>

#include "choice.h"
#include "export.h"
#include "kernels.h"
#include "pagewarp/moe.h"
#include "routing/checks.h"
#include "routing/cuda.h"
#include "routing/run.h"

namespace pagewarp::bindings {
namespace {

Scoring read_scoring(Arguments& in) {
  return read_choice<Scoring>(in, "scoring", {"softmax", "sigmoid", "identity"});
}

void route(Arguments& in) {
  const int picks = in.integer("picks");
  const RoutingTensors tensors{.logits = in.tensor("logits"),
                               .bias = in.optional_tensor("bias"),
                               .ids = in.tensor("ids"),
                               .weights = in.tensor("weights")};
  const RoutingOptions options{.scoring = read_scoring(in),
                               .renormalize = in.flag("renormalize"),
                               .scale = static_cast<float>(in.real("scale")),
                               .groups = in.integer("groups"),
                               .kept_groups = in.integer("kept_groups")};
  const TensorView places = in.optional_tensor("token_expert_indices");
  in.check().range("picks", picks, 1, routing::kMaxPicks);
  routing::Routing call = routing::check_routing(in.check(), tensors, options);
  const Axis tokens{"tokens", call.problem.tokens};
  in.check().shape("ids", tensors.ids, {tokens, {"picks", picks}});
  if (places.given()) {
    in.check().tensor("token_expert_indices", places, call.device, DType::kInt32,
                      {tokens, {"picks", picks}});
    in.check().contiguous("token_expert_indices", places);
    call.problem.places = static_cast<int*>(places.data);
  }
  routing::run(call, current_stream(call.device));
}

ffi::Array<ffi::Any> routing_kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  RoutingTensors tensors{.logits = {.dtype = in.dtype("dtype")}};
  if (const auto bias = in.optional_dtype("bias_dtype")) tensors.bias = {.dtype = *bias, .rank = 1};
  tensors.weights.dtype = in.dtype("weight_dtype");
  const int experts = in.integer("experts");
  const RoutingOptions options{.scoring = read_scoring(in), .groups = in.integer("groups")};
  return describe_kernels(std::array{
      kernel_source(routing::check_config(in.check(), tensors, experts, options), limits)});
}

}  // namespace

PW_EXPORT(route_tokens, "route_tokens", route)
PW_EXPORT(route_tokens_kernels, "route_tokens.kernels", routing_kernels)

}  // namespace pagewarp::bindings
