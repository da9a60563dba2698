#include "attention/check_variant.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <variant>

namespace pagewarp::attn {
namespace {

static_assert(kMaxVariantParameters == AttentionVariant::kMaxParameters);

constexpr std::int64_t kMaxSourceBytes = 1 << 16;
constexpr std::array<std::string_view, 5> kTakenNames = {"score", "keep", "total", "output",
                                                         "Place"};

bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

/// Names that start with an underscore are left to the compiler and the generated code.
bool is_identifier(std::string_view name) {
  const auto may_follow = [](char c) { return is_letter(c) || (c >= '0' && c <= '9') || c == '_'; };
  return !name.empty() && is_letter(name.front()) && std::ranges::all_of(name, may_follow);
}

[[noreturn]] void fail_name(const Checker& check, const std::string& name, const char* rule) {
  check.fail("a variant parameter is named '" + name + "'; " + rule);
}

void check_parameter(const Checker& check, const VariantParameter& parameter) {
  const auto& [name, dtype, is_tensor] = parameter;
  if (!is_identifier(name)) {
    fail_name(check, name, "it must be a letter, then any letters, digits and underscores");
  }
  if (std::ranges::find(kTakenNames, name) != kTakenNames.end()) {
    fail_name(check, name, "score, keep, total, output and Place are taken");
  }
  if (dtype == DType::kFloat32 || dtype == DType::kInt32 || dtype == DType::kInt64) return;
  if (!is_tensor) {
    check.fail_type("variant scalar " + name + " has dtype " + dtype_name(dtype) +
                    "; it must be float32, int32 or int64");
  }
  if (dtype != DType::kFloat16 && dtype != DType::kBFloat16 && dtype != DType::kUInt8 &&
      dtype != DType::kBool) {
    check.fail_type("variant tensor " + name + " has dtype " + dtype_name(dtype) +
                    "; it must be float32, int32, int64, float16, bfloat16, uint8 or bool");
  }
}

[[noreturn]] void fail_kind(const Checker& check, const VariantParameter& parameter,
                            const VariantArgument& argument, const char* wanted) {
  constexpr std::array kKinds = {"a tensor", "a float", "an int"};
  check.fail_type("variant argument " + parameter.name + " is " + kKinds[argument.index()] +
                  "; it must be " + wanted);
}

VariantWords tensor_words(const Checker& check, Device device, const VariantParameter& parameter,
                          const VariantArgument& argument) {
  const auto* tensor = std::get_if<TensorView>(&argument);
  if (tensor == nullptr) fail_kind(check, parameter, argument, "a tensor");
  const char* name = parameter.name.c_str();
  const i64 count = check.contiguous(name, *tensor);
  check.dtype(name, *tensor, {parameter.dtype});
  check.on_device(name, *tensor, device);
  return {reinterpret_cast<std::uintptr_t>(tensor->data), count};
}

VariantWords scalar_words(const Checker& check, const VariantParameter& parameter,
                          const VariantArgument& argument) {
  const auto* integer = std::get_if<std::int64_t>(&argument);
  if (parameter.dtype == DType::kFloat32) {
    const auto* real = std::get_if<double>(&argument);
    if (real == nullptr && integer == nullptr) fail_kind(check, parameter, argument, "a number");
    const float value = real != nullptr ? static_cast<float>(*real) : static_cast<float>(*integer);
    return {std::bit_cast<u32>(value), 0};
  }
  if (integer == nullptr) fail_kind(check, parameter, argument, "an int");
  if (parameter.dtype == DType::kInt32) {
    using Limits = std::numeric_limits<int>;
    check.range(parameter.name.c_str(), *integer, Limits::min(), Limits::max());
  }
  return {static_cast<u64>(*integer), 0};
}

}  // namespace

void check_variant(const Checker& check, const AttentionVariant& variant) {
  const auto& parameters = variant.parameters;
  check.range("the size in bytes of the variant's source", std::ssize(variant.source), 0,
              kMaxSourceBytes);
  if (variant.source.find('\0') != std::string::npos) {
    check.fail("the variant's source has a null character; it must be text");
  }
  check.range("the variant's parameter count", std::ssize(parameters), 0, kMaxVariantParameters);
  for (const VariantParameter& parameter : parameters) {
    check_parameter(check, parameter);
    if (std::ranges::count(parameters, parameter.name, &VariantParameter::name) > 1) {
      fail_name(check, parameter.name, "another has that name too");
    }
  }
}

void add_variant(const Checker& check, const AttentionSpec& spec, const AttentionOptions& options,
                 Problem& problem) {
  const auto& arguments = options.variant_arguments;
  if (options.variant == nullptr) {
    if (!arguments.empty()) check.fail("there are variant arguments, but there is no variant");
    return;
  }
  const AttentionVariant& variant = *options.variant;
  check_variant(check, variant);
  if (arguments.size() != variant.parameters.size()) {
    check.fail("the variant's argument count is " + std::to_string(arguments.size()) +
               "; it must be " + std::to_string(variant.parameters.size()));
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const VariantParameter& parameter = variant.parameters[i];
    problem.variant_arguments[i] = parameter.is_tensor
                                       ? tensor_words(check, spec.device, parameter, arguments[i])
                                       : scalar_words(check, parameter, arguments[i]);
  }
  if (!variant.softmax && (problem.lse.data != nullptr || problem.sinks != nullptr)) {
    check.fail(std::string(problem.sinks != nullptr ? "sinks" : "lse") +
               " is given, but the variant has no softmax; there is then no sum of exponentials");
  }
  if (spec.device.kind == DeviceKind::kCpu) {
    check.fail("a variant is given, but the tensors are on the CPU; a variant needs a GPU");
  }
  problem.features |= kVariant;
}

}  // namespace pagewarp::attn
