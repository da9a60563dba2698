#include "attention/sources.h"

#include <string>
#include <string_view>

#include "attention/choose.h"
#include "attention/kernels/work.h"

namespace pagewarp::attn {
namespace {

std::string name_of(KernelKind kind) {
  if (kind == KernelKind::kNarrow) return "narrow";
  return kind == KernelKind::kWideHopper ? "wide_hopper" : "wide_portable";
}

std::string include(const std::string& file) {
  return "#include \"attention/kernels/" + file + "\"\n";
}

std::string literal(int value) { return std::to_string(value); }
std::string literal(bool value) { return value ? "true" : "false"; }
std::string literal(Element type) { return "Element(" + literal(static_cast<int>(type)) + ")"; }
std::string literal(KernelKind kind) {
  return "KernelKind(" + literal(static_cast<int>(kind)) + ")";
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

KernelSource kernel_source(const KernelConfig& config, const DeviceLimits& limits) {
  std::string text = include("config.h") + "namespace pagewarp::attn {\n";
  text += "constexpr KernelConfig kConfig{";
  for_each_field(config, [&](std::string_view name, auto value) {
    text += "." + std::string(name) + " = " + literal(value) + ", ";
  });
  text += "};\n}\n" + include(name_of(config.kind) + ".cuh");
  return {.entry = "attention_" + name_of(config.kind),
          .text = text,
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = config.threads(),
          .shared_bytes = config.shared_bytes()};
}

}  // namespace pagewarp::attn
