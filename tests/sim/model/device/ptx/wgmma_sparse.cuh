// The simulator's model of src/device/ptx/wgmma_sparse.cuh.
#pragma once

#include "device/ptx/wgmma.cuh"
#include "device/types.h"
#include "sim/calls.h"

namespace pagewarp::ptx {

template <Element kType, int kSelector, int kCount>
inline void wgmma_sparse(float (&d)[kCount], const u32 (&a)[4], u64 b, const u32& positions,
                         bool accumulate, PW_SITE) {
  static_assert(kIsWgmmaForm<kType, false, kCount> && kType != Element::kE5M2);
  static_assert(kSelector >= 0 && kSelector < element_bytes(kType));
  sim::wgmma({kType, 2 * kCount, true, false, accumulate, 0, b, sim::Product::kSparse, kSelector},
             d, a, &positions, site);
}

template <int kCount>
inline void wgmma_sparse_e4m3(float (&d)[kCount], u64 a, u64 b, const u32& positions,
                              bool accumulate, PW_SITE) {
  static_assert(kIsWgmmaForm<Element::kE4M3, false, kCount>);
  sim::wgmma({Element::kE4M3, 2 * kCount, false, false, accumulate, a, b, sim::Product::kSparse}, d,
             nullptr, &positions, site);
}

}  // namespace pagewarp::ptx
