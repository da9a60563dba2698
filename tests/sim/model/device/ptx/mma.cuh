// The simulator's model of src/device/ptx/mma.cuh.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "sim/calls.h"

namespace pagewarp::ptx {

inline void load_matrices(u32 (&out)[4], SharedAddress row, PW_SITE) {
  sim::load_matrices(out, row, false, site);
}

inline void load_matrices_transposed(u32 (&out)[4], SharedAddress row, PW_SITE) {
  sim::load_matrices(out, row, true, site);
}

inline void store_matrices(SharedAddress row, const u32 (&in)[4], PW_SITE) {
  sim::store_matrices(row, in, site);
}

template <Element kType>
inline void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1, PW_SITE) {
  static_assert(element_bytes(kType) == 2);
  sim::mma(kType, d, a, {{b0, b1}}, site);
}

}  // namespace pagewarp::ptx
