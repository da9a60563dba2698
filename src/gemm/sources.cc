#include "gemm/sources.h"

#include <string>

#include "gemm/choose.h"
#include "gemm/formats.h"
#include "gemm/fusion.h"
#include "gemm/kernels/sum_splits.h"
#include "runtime/config_text.h"

namespace pagewarp::gemm {
namespace {

std::string fusion_text(const Fusion& fusion) {
  if (fusion == Fusion{}) return "";
  return ".fusion = {" + field("gate", "Gate", fusion.gate) + field("gathers", fusion.gathers) +
         "}, ";
}

std::string form_text(const Form& form) {
  return ".form = {" + field("weights", "Weights", form.weights) +
         field("type", "Operand", form.type) + field("out_type", form.out_type) +
         field("fast_sums", form.fast_sums) + field("group", form.group) +
         field("zero_points", form.zero_points) + field("grouped", form.grouped) +
         fusion_text(form.fusion) + "}, ";
}

std::string shape_text(const Shape& shape) {
  return ".shape = {" + field("warpgroups", shape.warpgroups) + field("slabs", shape.slabs) +
         field("columns", shape.columns) + field("token_rows", shape.token_rows) +
         field("panels", shape.panels) + field("stages", shape.stages) +
         field("weight_bytes", shape.weight_bytes) + field("cluster", shape.cluster) +
         field("blocks_per_sm", shape.blocks_per_sm) + "}, ";
}

}  // namespace

KernelSource kernel_source(const Config& config, const DeviceLimits& limits) {
  Form form = config.form;
  form.fast_sums = form.fast_sums && limits.hopper_kernels;  // One portable kernel serves both.
  return {.entry = limits.hopper_kernels ? "gemm_hopper" : "gemm_portable",
          .text = configured_text("gemm", form_text(form) + shape_text(config.shape),
                                  format_of(form.weights).kernel(limits).file),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = threads_of(config.shape, limits),
          .shared_bytes = shared_bytes_of(config, limits),
          .cluster = config.shape.cluster};
}

KernelSource kernel_source(SumConfig config, const DeviceLimits& limits) {
  const Form form{.type = config.integers ? Operand::kI8 : Operand::kF16,
                  .out_type = config.out_type};
  return {.entry = "gemm_sum_splits",
          .text = configured_text("gemm", form_text(form), "sum_splits.cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = kSumThreads};
}

std::vector<KernelSource> kernel_sources(const Form& form, int channels, int depth, int experts,
                                         const DeviceLimits& limits) {
  std::vector<KernelSource> sources;
  bool splits = false;
  for (Choice& choice : every_choice(form, channels, depth, experts, limits)) {
    choice.config.form.fusion = possible_fusion(choice.config, channels, limits, form.fusion);
    sources.push_back(kernel_source(choice.config, limits));
    splits = splits || choice.splits.need_workspace();
  }
  if (splits) sources.push_back(kernel_source(SumConfig::of(form), limits));
  return sources;
}

}  // namespace pagewarp::gemm
