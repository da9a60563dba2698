// The simulator's model of src/device/ptx/wgmma.cuh.
#pragma once

#include "device/types.h"
#include "sim/calls.h"

namespace pagewarp::ptx {

inline void wgmma_fence(PW_SITE) { sim::wgmma_fence(site); }
inline void wgmma_commit(PW_SITE) { sim::wgmma_commit(site); }

/// The simulator keeps the addresses of a product's registers and writes through them here. The
/// host compiler allows for that, as for any call that it cannot see into.
template <int kPending>
inline void wgmma_wait(PW_SITE) {
  sim::wgmma_wait(kPending, site);
}

template <int kCount>
inline void pin_registers(float (&values)[kCount]) {
  asm volatile("" ::"r"(values) : "memory");
}

template <int kCount>
inline void pin_registers(u32 (&values)[kCount]) {
  asm volatile("" ::"r"(values) : "memory");
}

template <int kCount>
inline void pin_registers(int (&values)[kCount]) {
  asm volatile("" ::"r"(values) : "memory");
}

template <Element kType, bool kTransposeB, int kCount>
constexpr bool kIsWgmmaForm = element_bytes(kType) <= 2 && !(is_fp8(kType) && kTransposeB) &&
                              kCount % 8 == 0 && kCount <= 128;

template <Element kType, bool kTransposeB, int kCount>
inline void wgmma(float (&d)[kCount], u64 a, u64 b, bool accumulate, PW_SITE) {
  static_assert(kIsWgmmaForm<kType, kTransposeB, kCount>);
  sim::wgmma({kType, 2 * kCount, false, kTransposeB, accumulate, a, b}, d, nullptr, nullptr, site);
}

template <Element kType, bool kTransposeB, int kCount>
inline void wgmma(float (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate, PW_SITE) {
  static_assert(kIsWgmmaForm<kType, kTransposeB, kCount>);
  sim::wgmma({kType, 2 * kCount, true, kTransposeB, accumulate, 0, b}, d, a, nullptr, site);
}

}  // namespace pagewarp::ptx
