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
  sim::store_matrices(row, in, false, site);
}

inline void store_matrices_transposed(SharedAddress row, const u32 (&in)[4], PW_SITE) {
  sim::store_matrices(row, in, true, site);
}

template <Element kType>
inline void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1, PW_SITE) {
  static_assert(element_bytes(kType) == 2);
  sim::mma(kType, d, a, {{b0, b1}}, site);
}

inline void mma_int8(int* d, const u32 (&a)[4], u32 b0, u32 b1, PW_SITE) {
  sim::mma_int8(d, a, {{b0, b1}}, site);
}

template <Element kType, int kSelector>
inline void mma_sparse(float* d, const u32 (&a)[4], const u32 (&b)[4], u32 positions, PW_SITE) {
  static_assert(element_bytes(kType) == 2 && (kSelector == 0 || kSelector == 1));
  sim::mma_sparse(kType, kSelector, d, a, b, positions, site);
}

}  // namespace pagewarp::ptx
