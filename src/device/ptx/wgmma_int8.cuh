// wgmma for signed bytes, with exact sums in 32 bits. The rules of wgmma.cuh apply.
#pragma once

#include "device/ptx/wgmma.cuh"
#include "device/types.h"

namespace pagewarp::ptx {

// clang-format off
#define PW_SUM "+r"
#define PW_WGMMA_INT8(type, n, i0, i1, i2, ...)                                                \
  if constexpr (kCount * 2 == (n))                                                             \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #i2 ", 0;\n"                             \
                 "wgmma.mma_async.sync.aligned.m64n" #n type " {" PW_SLOTS_##n "}, %" #i0      \
                 ", %" #i1 ", p;\n}"                                                           \
                 : PW_BIND_##n                                                                 \
                 : "l"(a), "l"(b), "r"(int{accumulate}));

#define PW_WGMMA_INT8_REGISTERS(type, n, i0, i1, i2, i3, i4, i5, ...)                          \
  if constexpr (kCount * 2 == (n))                                                             \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #i5 ", 0;\n"                             \
                 "wgmma.mma_async.sync.aligned.m64n" #n type " {" PW_SLOTS_##n "}, {%" #i0     \
                 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", p;\n}"                            \
                 : PW_BIND_##n                                                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}));
// clang-format on

/// d = a * b, plus d if `accumulate`, for a K of 32. Both descriptors are of K-major matrices.
template <int kCount>
PW_INLINE void wgmma_int8(int (&d)[kCount], u64 a, u64 b, bool accumulate) {
  static_assert(kCount % 8 == 0 && kCount <= 128);
  PW_EACH_N(PW_WGMMA_INT8, "k32.s32.s8.s8")
}

/// The same, with `a` in registers.
template <int kCount>
PW_INLINE void wgmma_int8(int (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
  static_assert(kCount % 8 == 0 && kCount <= 128);
  PW_EACH_N(PW_WGMMA_INT8_REGISTERS, "k32.s32.s8.s8")
}

#undef PW_SUM

}  // namespace pagewarp::ptx
