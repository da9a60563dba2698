#include "cascade/sources.h"

#include <algorithm>

#include "attention/cuda.h"
#include "attention/kernels/features.h"
#include "cascade/place.h"
#include "cascade/workspace.h"
#include "core/element.h"
#include "merge/cuda.h"

namespace pagewarp::cascade {

merge::Config merge_config(const CascadeSpec& spec) {
  return {.type = Element::kF32,
          .out_type = element_of(spec.attention.out_dtype.value_or(spec.attention.dtype)),
          .states = spec.levels,
          .dim = spec.attention.value_dim,
          .partial = true};
}

std::vector<KernelSource> kernel_sources(const CascadeSpec& spec, const DeviceLimits& limits,
                                         u32 features) {
  std::vector<KernelSource> sources =
      attn::kernel_sources(level_spec(spec, 0), limits, features & ~attn::kTreeMask);
  for (const KernelSource& source :
       attn::kernel_sources(level_spec(spec, spec.levels - 1), limits, features)) {
    if (std::ranges::find(sources, source) == sources.end()) sources.push_back(source);
  }
  sources.push_back(place_source(limits));
  sources.push_back(merge::kernel_source(merge_config(spec), limits));
  return sources;
}

}  // namespace pagewarp::cascade
