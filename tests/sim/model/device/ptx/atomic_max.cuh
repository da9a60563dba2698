// The simulator's model of src/device/ptx/atomic_max.cuh.
#pragma once

#include "device/types.h"
#include "sim/calls.h"

namespace pagewarp::ptx {

inline void atomic_max_global(u32* address, u32 value, PW_SITE) {
  sim::check_global(sim::Access::kAtomic, address, sizeof(u32), alignof(u32), site);
  *address = greater(*address, value);
}

}  // namespace pagewarp::ptx
