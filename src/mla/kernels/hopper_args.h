// The arguments of the Hopper kernel.
#pragma once

#include "device/types.h"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

struct HopperArgs {
  TensorMap latent_map;  ///< Axes: 64 channels, slot, panel, page. A box is a step.
  TensorMap rope_map;
  bool has_maps;  ///< If not, cp.async loads every step.
  /// If not 0, the cache has at most 2^32 slots, and every part of slot s is at s times this many
  /// bytes.
  u32 row_stride;
  RunArgs run;
};

}  // namespace pagewarp::mla
