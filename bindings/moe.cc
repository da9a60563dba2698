// `expert_layer` through the FFI. python/pagewarp/_moe.py passes the same arguments.
#include "pagewarp/moe.h"

#include <cstdint>
#include <string>

#include "choice.h"
#include "core/element.h"
#include "export.h"
#include "kernels.h"
#include "moe/checks.h"
#include "moe/pass.h"
#include "packed.h"
#include "packed/header.h"
#include "packed/product.h"

namespace pagewarp::bindings {
namespace {

/// Takes three arguments: whether they are packed, and then two as each kind has.
ExpertWeights read_weights(Arguments& in, const char* name, const char* scales_name) {
  if (in.flag(name)) return {.packed = read_packed(in, name)};
  return {.values = in.tensor(name), .scales = in.optional_tensor(scales_name)};
}

/// If the caller can allocate, it only returns the bytes to come back with.
std::int64_t run_experts(Arguments& in) {
  const bool can_allocate = in.flag("can_allocate");
  const Experts experts{.gate_up = read_weights(in, "gate_up", "gate_up_scales"),
                        .down = read_weights(in, "down", "down_scales"),
                        .activation = read_activation(in)};
  const ExpertTensors tensors{.x = in.tensor("x"),
                              .ids = in.tensor("ids"),
                              .weights = in.tensor("weights"),
                              .expert_map = in.optional_tensor("expert_map"),
                              .out = in.tensor("out"),
                              .workspace = in.optional_tensor("workspace"),
                              .status = in.optional_tensor("status")};
  if (can_allocate) {
    const auto [picks, width, inner_width] = moe::check_layer(in.check(), experts, tensors).sizes;
    return static_cast<std::int64_t>(
        expert_workspace_bytes(static_cast<int>(tensors.x.shape[0]), picks, width, inner_width));
  }
  expert_layer(experts, tensors, current_stream(tensors.x.device));
  return 0;
}

std::int64_t workspace_bytes(Arguments& in) {
  const int tokens = in.integer("tokens");
  const int picks = in.integer("picks");
  const int width = in.integer("width");
  const int inner_width = in.integer("inner_width");
  return static_cast<std::int64_t>(expert_workspace_bytes(tokens, picks, width, inner_width));
}

enum class Stored : std::uint8_t { kPlain, kInt4, kInt8, kBlockFp8 };

ffi::Array<ffi::Any> expert_kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  const TensorView x{.dtype = in.dtype("dtype")};
  const auto stored = read_choice<Stored>(in, "format", {"plain", "int4", "int8", "fp8block"});
  const Activation activation = read_activation(in);
  const PackedInfo info{.kind = stored == Stored::kInt8 ? PackedKind::kInt8 : PackedKind::kInt4,
                        .dtype = x.dtype,
                        .experts = in.integer("experts"),
                        .channels = in.integer("width"),
                        .depth = in.integer("inner_width"),
                        .group = in.integer("group"),
                        .zero_points = in.flag("zero_points")};
  in.check().dtype("x", x, {DType::kFloat16, DType::kBFloat16});
  in.check().range("experts", info.experts, 1, moe::kMaxExperts);
  moe::check_sizes(in.check(), 1, 1, info.channels, info.depth);
  moe::Product product{moe::unpacked_form(x.dtype, stored == Stored::kBlockFp8),
                       {.experts = info.experts}};
  if (stored == Stored::kInt4 || stored == Stored::kInt8) {
    packed::check_description(in.check(), info);
    product.form = packed::form_of(info, element_of(x.dtype));
  }
  const moe::Layer layer{.dtype = x.dtype,
                         .activation = activation,
                         .sizes = {1, info.channels, info.depth},
                         .gate_up = product,
                         .down = product};
  return describe_kernels(moe::kernel_sources(layer, limits));
}

}  // namespace

PW_EXPORT(expert_layer, "expert_layer", run_experts)
PW_EXPORT(expert_workspace_bytes, "expert_workspace_bytes", workspace_bytes)
PW_EXPORT(expert_layer_kernels, "expert_layer.kernels", expert_kernels)

}  // namespace pagewarp::bindings
