#include "mla/sources.h"

#include <string>

#include "mla/kernels/portable_shape.h"
#include "mla/kernels/schedule_args.h"
#include "runtime/config_text.h"

namespace pagewarp::mla {
namespace {

constexpr int kHopperThreads = 384;
constexpr int kHopperSharedBytes = 232448;

struct KernelShape {
  std::string name;  ///< Of its file, and of its entry after "mla_".
  int threads;
  int shared_bytes;
};

KernelShape shape_of(const KernelKey& key) {
  if (key.role == KernelKey::Role::kSchedule) {
    return {"schedule", kScheduleThreads, kScheduleSharedBytes};
  }
  if (key.role == KernelKey::Role::kMerge) return {"merge", kMergeThreads, 0};
  if (key.limits.hopper_kernels) return {"hopper", kHopperThreads, kHopperSharedBytes};
  return {"portable", kPortableThreads, kPortableSharedBytes};
}

std::string fields_of(const Config& config) {
  return field("type", config.type) + field("latent_type", config.latent_type) +
         field("rope_type", config.rope_type) + field("group_scales", config.group_scales) +
         field("sparse", config.sparse) + field("tile_rows", config.tile_rows);
}

}  // namespace

KernelKey KernelKey::schedule(const Choice& choice) { return {Role::kSchedule, choice.limits, {}}; }

KernelKey KernelKey::attend(const Choice& choice, Element type, const CacheFormat& format) {
  return {Role::kAttend,
          choice.limits,
          {.type = type,
           .latent_type = format.latent_type,
           .rope_type = format.rope_type,
           .group_scales = format.group_scales,
           .sparse = choice.sparse,
           .tile_rows = choice.tile_rows}};
}

KernelKey KernelKey::merge(const Choice& choice, Element type) {
  return {Role::kMerge,
          choice.limits,
          {.type = type, .sparse = choice.sparse, .tile_rows = choice.tile_rows}};
}

KernelSource kernel_source(const KernelKey& key, const DeviceLimits& /*current*/) {
  const KernelShape shape = shape_of(key);
  return {.entry = "mla_" + shape.name,
          .text = configured_text("mla", fields_of(key.config), shape.name + ".cuh"),
          .arch = key.limits.arch,
          .feature_arch = key.limits.feature_arch,
          .threads = shape.threads,
          .shared_bytes = shape.shared_bytes};
}

std::vector<KernelSource> kernel_sources(const Choice& choice, Element type,
                                         const CacheFormat& format) {
  std::vector<KernelSource> sources{kernel_source(KernelKey::attend(choice, type, format)),
                                    kernel_source(KernelKey::merge(choice, type))};
  if (!choice.sparse) sources.push_back(kernel_source(KernelKey::schedule(choice)));
  return sources;
}

}  // namespace pagewarp::mla
