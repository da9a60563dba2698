// The simulator's model of src/device/ptx/wgmma_int8.cuh.
#pragma once

#include "device/ptx/wgmma.cuh"
#include "device/types.h"
#include "sim/calls.h"

namespace pagewarp::ptx {

template <int kCount>
inline void wgmma_int8(int (&d)[kCount], u64 a, u64 b, bool accumulate, PW_SITE) {
  static_assert(kCount % 8 == 0 && kCount <= 128);
  sim::wgmma({Element::kE4M3, 2 * kCount, false, false, accumulate, a, b, sim::Product::kIntegers},
             d, nullptr, nullptr, site);
}

template <int kCount>
inline void wgmma_int8(int (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate, PW_SITE) {
  static_assert(kCount % 8 == 0 && kCount <= 128);
  sim::wgmma({Element::kE4M3, 2 * kCount, true, false, accumulate, 0, b, sim::Product::kIntegers},
             d, a, nullptr, site);
}

}  // namespace pagewarp::ptx
