// wgmma with a 2:4 sparse A. The rules of wgmma.cuh apply, and mma.cuh describes the operands.
//
// ptxas 13.0 reuses the register of the positions if a product is still running when its loop turns
// round. So end sparse products with `wgmma_wait<0>`, in the iteration that starts them.
#pragma once

#include "device/ptx/wgmma.cuh"
#include "device/types.h"

namespace pagewarp::ptx {

// clang-format off
#define PW_SUM "+f"
#define PW_SPARSE_TYPES_F16 "k32.f32.f16.f16"
#define PW_SPARSE_TYPES_BF16 "k32.f32.bf16.bf16"
#define PW_SPARSE_TYPES_E4M3 "k64.f32.e4m3.e4m3"

#define PW_SPARSE_REGISTERS(type, n, i0, i1, i2, i3, i4, i5, i6, i7)                           \
  if constexpr (kType == Element::k##type && kCount * 2 == (n))                                \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #i7 ", 0;\n"                             \
                 "wgmma.mma_async.sp.sync.aligned.m64n" #n PW_SPARSE_TYPES_##type              \
                 " {" PW_SLOTS_##n "}, {%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4        \
                 ", %" #i5 ", %" #i6 ", p, 1, 1" PW_FLAGS_##type(", 0") ";\n}"                 \
                 : PW_BIND_##n                                                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(positions),         \
                   "n"(kSelector), "r"(int{accumulate}));

#define PW_SPARSE_SHARED(type, n, i0, i1, i2, i3, ...)                                         \
  if constexpr (kCount * 2 == (n))                                                             \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #i3 ", 0;\n"                             \
                 "wgmma.mma_async.sp.sync.aligned.m64n" #n PW_SPARSE_TYPES_##type              \
                 " {" PW_SLOTS_##n "}, %" #i0 ", %" #i1 ", %" #i2 ", 0, p, 1, 1;\n}"           \
                 : PW_BIND_##n                                                                 \
                 : "l"(a), "l"(b), "r"(positions), "r"(int{accumulate}));
// clang-format on

/// d = a * b, plus d if `accumulate`, for 64 bytes of K of a K-major `b`. Each warp gives 16 rows
/// of `a` and their `positions`, which must be left alone as long as `a`.
///
/// A 16-bit type takes them as `mma_sparse` does. For e4m3 the selector is 0, register r holds the
/// four survivors of columns 32 * (r / 2) + 8 * place onwards, and a lane's positions are those of
/// row quad + 8 * (place % 2) for the 32 columns from 32 * (place / 2).
template <Element kType, int kSelector, int kCount>
PW_INLINE void wgmma_sparse(float (&d)[kCount], const u32 (&a)[4], u64 b, const u32& positions,
                            bool accumulate) {
  static_assert(kIsWgmmaForm<kType, false, kCount> && kType != Element::kE5M2);
  static_assert(kSelector >= 0 && kSelector < element_bytes(kType));
  PW_EACH_N(PW_SPARSE_REGISTERS, F16)
  PW_EACH_N(PW_SPARSE_REGISTERS, BF16)
  PW_EACH_N(PW_SPARSE_REGISTERS, E4M3)
}

/// The same for e4m3, with 32 bytes of survivors from each row of a K-major `a` in shared memory.
template <int kCount>
PW_INLINE void wgmma_sparse_e4m3(float (&d)[kCount], u64 a, u64 b, const u32& positions,
                                 bool accumulate) {
  static_assert(kIsWgmmaForm<Element::kE4M3, false, kCount>);
  PW_EACH_N(PW_SPARSE_SHARED, E4M3)
}

#undef PW_SUM

}  // namespace pagewarp::ptx
