#include "attention/sources.h"

#include <string>
#include <string_view>

#include "attention/choose.h"
#include "attention/kernels/work.h"
#include "core/element.h"
#include "runtime/config_text.h"

namespace pagewarp::attn {

namespace {

std::string name_of(KernelKind kind) {
  if (kind == KernelKind::kNarrow) return "narrow";
  return kind == KernelKind::kWideHopper ? "wide_hopper" : "wide_portable";
}

std::string include(const std::string& file) {
  return "#include \"attention/kernels/" + file + "\"\n";
}

std::string config_definition(const KernelConfig& config) {
  std::string text = "constexpr KernelConfig kConfig{" + field("kind", "KernelKind", config.kind) +
                     field("query_type", config.query_type) + field("kv_type", config.kv_type) +
                     field("out_type", config.out_type) + field("head_dim", config.head_dim) +
                     field("value_dim", config.value_dim) + field("features", config.features) +
                     field("segmented", config.segmented);
  for_each_tuned_field(config,
                       [&](std::string_view name, auto value) { text += field(name, value); });
  return text + "};\n";
}

std::string scalar_type(DType dtype) {
  if (dtype == DType::kFloat32) return "float";
  if (dtype == DType::kInt32) return "int";
  return dtype == DType::kInt64 ? "i64" : "u8";
}

/// The member through which a variant's source reads its parameter number `index`.
std::string parameter_definition(const VariantParameter& parameter, std::size_t index) {
  const std::string words = "pagewarp_arguments[" + std::to_string(index) + "]";
  const std::string type = scalar_type(parameter.dtype);
  if (!parameter.is_tensor) {
    const std::string value =
        parameter.dtype == DType::kFloat32
            ? "::pagewarp::ptx::float_from_bits(unsigned(" + words + ".first))"
            : "static_cast<::pagewarp::i64>(" + words + ".first)";
    return "const " + type + " " + parameter.name + " = " + value + ";\n";
  }
  if (parameter.dtype == DType::kFloat16 || parameter.dtype == DType::kBFloat16) {
    return "const VariantHalfTensor<" + literal(element_of(parameter.dtype)) + "> " +
           parameter.name + "{{" + words + "}};\n";
  }
  return "const VariantTensor<" + type + "> " + parameter.name + "{" + words + "};\n";
}

std::string variant_definition(const AttentionVariant* variant) {
  if (variant == nullptr) return "struct Variant : VariantBase {};\n";
  std::string text = "struct Variant : VariantBase {\n";
  text += "static constexpr bool kSoftmax = " + literal(variant->softmax) + ";\n";
  for (std::size_t i = 0; i < variant->parameters.size(); ++i) {
    text += parameter_definition(variant->parameters[i], i);
  }
  // The compiler then counts lines as the user does.
  return text + "#line 1 \"variant\"\n" + variant->source + "\n};\n";
}

}  // namespace

KernelSource schedule_source(const DeviceLimits& limits) {
  return {.entry = "attention_schedule",
          .text = include("schedule.cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = kScheduleThreads,
          .shared_bytes = kScheduleSharedBytes};
}

KernelSource kernel_source(const KernelConfig& config, const AttentionVariant* variant,
                           const DeviceLimits& limits) {
  const std::string text = include("config.h") + include("variant.cuh") +
                           "namespace pagewarp::attn {\n" + config_definition(config) +
                           variant_definition(variant) + "}\n" +
                           include(name_of(config.kind) + ".cuh");
  return {.entry = "attention_" + name_of(config.kind),
          .text = text,
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = config.threads(),
          .shared_bytes = config.shared_bytes()};
}

}  // namespace pagewarp::attn
