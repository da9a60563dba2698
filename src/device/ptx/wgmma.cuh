// Warpgroup-wide asynchronous matrix products (sm_90a). All 128 threads must call them together.
//
// An accumulator of 64 x N floats is N / 2 registers in each thread. From a product's issue to the
// wait that covers it, its accumulator, its A registers and its shared operands must be left alone.
#pragma once

#include "device/types.h"

namespace pagewarp::ptx {

/// Orders earlier register accesses before the products that follow.
PW_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

PW_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most the `kPending` newest groups are unfinished.
template <int kPending>
PW_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Stops the compiler from moving uses of these registers across a fence or a wait.
template <int kCount>
PW_INLINE void pin_registers(float (&values)[kCount]) {
  PW_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
PW_INLINE void pin_registers(u32 (&values)[kCount]) {
  PW_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

template <int kCount>
PW_INLINE void pin_registers(int (&values)[kCount]) {
  PW_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// An asm statement must spell out its operands, so each N has its own. PW_SLOTS_N names the
// accumulator's operands, PW_BIND_N binds them, and PW_EACH_N gives the numbers of the next eight.
// Each file that uses them defines PW_SUM, the constraint of an accumulator's register.
// clang-format off
#define PW_SUM "+f"
#define PW_BIND8(i) PW_SUM(d[i]), PW_SUM(d[(i) + 1]), PW_SUM(d[(i) + 2]), PW_SUM(d[(i) + 3]), \
                    PW_SUM(d[(i) + 4]), PW_SUM(d[(i) + 5]), PW_SUM(d[(i) + 6]), PW_SUM(d[(i) + 7])
#define PW_SLOTS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PW_SLOTS_32 PW_SLOTS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PW_SLOTS_48 PW_SLOTS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define PW_SLOTS_64 PW_SLOTS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define PW_SLOTS_80 PW_SLOTS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define PW_SLOTS_96 PW_SLOTS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define PW_SLOTS_112 PW_SLOTS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define PW_SLOTS_128 PW_SLOTS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define PW_SLOTS_144 PW_SLOTS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define PW_SLOTS_160 PW_SLOTS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define PW_SLOTS_176 PW_SLOTS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define PW_SLOTS_192 PW_SLOTS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define PW_SLOTS_208 PW_SLOTS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define PW_SLOTS_224 PW_SLOTS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define PW_SLOTS_240 PW_SLOTS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define PW_SLOTS_256 PW_SLOTS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define PW_BIND_16 PW_BIND8(0)
#define PW_BIND_32 PW_BIND_16, PW_BIND8(8)
#define PW_BIND_48 PW_BIND_32, PW_BIND8(16)
#define PW_BIND_64 PW_BIND_48, PW_BIND8(24)
#define PW_BIND_80 PW_BIND_64, PW_BIND8(32)
#define PW_BIND_96 PW_BIND_80, PW_BIND8(40)
#define PW_BIND_112 PW_BIND_96, PW_BIND8(48)
#define PW_BIND_128 PW_BIND_112, PW_BIND8(56)
#define PW_BIND_144 PW_BIND_128, PW_BIND8(64)
#define PW_BIND_160 PW_BIND_144, PW_BIND8(72)
#define PW_BIND_176 PW_BIND_160, PW_BIND8(80)
#define PW_BIND_192 PW_BIND_176, PW_BIND8(88)
#define PW_BIND_208 PW_BIND_192, PW_BIND8(96)
#define PW_BIND_224 PW_BIND_208, PW_BIND8(104)
#define PW_BIND_240 PW_BIND_224, PW_BIND8(112)
#define PW_BIND_256 PW_BIND_240, PW_BIND8(120)
#define PW_EACH_N(X, type) \
  X(type, 16, 8, 9, 10, 11, 12, 13, 14, 15) \
  X(type, 32, 16, 17, 18, 19, 20, 21, 22, 23) \
  X(type, 48, 24, 25, 26, 27, 28, 29, 30, 31) \
  X(type, 64, 32, 33, 34, 35, 36, 37, 38, 39) \
  X(type, 80, 40, 41, 42, 43, 44, 45, 46, 47) \
  X(type, 96, 48, 49, 50, 51, 52, 53, 54, 55) \
  X(type, 112, 56, 57, 58, 59, 60, 61, 62, 63) \
  X(type, 128, 64, 65, 66, 67, 68, 69, 70, 71) \
  X(type, 144, 72, 73, 74, 75, 76, 77, 78, 79) \
  X(type, 160, 80, 81, 82, 83, 84, 85, 86, 87) \
  X(type, 176, 88, 89, 90, 91, 92, 93, 94, 95) \
  X(type, 192, 96, 97, 98, 99, 100, 101, 102, 103) \
  X(type, 208, 104, 105, 106, 107, 108, 109, 110, 111) \
  X(type, 224, 112, 113, 114, 115, 116, 117, 118, 119) \
  X(type, 240, 120, 121, 122, 123, 124, 125, 126, 127) \
  X(type, 256, 128, 129, 130, 131, 132, 133, 134, 135)

// 16-bit types end in the flags that transpose operands; FP8 types have none.
#define PW_TYPES_F16 "k16.f32.f16.f16"
#define PW_TYPES_BF16 "k16.f32.bf16.bf16"
#define PW_TYPES_E4M3 "k32.f32.e4m3.e4m3"
#define PW_TYPES_E5M2 "k32.f32.e5m2.e5m2"
#define PW_FLAGS_F16(flags) flags
#define PW_FLAGS_BF16(flags) flags
#define PW_FLAGS_E4M3(flags)
#define PW_FLAGS_E5M2(flags)

#define PW_WGMMA_SHARED(type, n, i0, i1, i2, i3, i4, i5, i6, i7)                             \
  if constexpr (kType == Element::k##type && kCount * 2 == (n))                              \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #i2 ", 0;\n"                           \
                 "wgmma.mma_async.sync.aligned.m64n" #n PW_TYPES_##type " {" PW_SLOTS_##n    \
                 "}, %" #i0 ", %" #i1 ", p, 1, 1" PW_FLAGS_##type(", 0, %" #i3) ";\n}"       \
                 : PW_BIND_##n                                                               \
                 : "l"(a), "l"(b), "r"(int{accumulate}), "n"(int{kTransposeB}));

#define PW_WGMMA_REGISTERS(type, n, i0, i1, i2, i3, i4, i5, i6, i7)                          \
  if constexpr (kType == Element::k##type && kCount * 2 == (n))                              \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #i5 ", 0;\n"                           \
                 "wgmma.mma_async.sync.aligned.m64n" #n PW_TYPES_##type " {" PW_SLOTS_##n    \
                 "}, {%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", p, 1, 1"            \
                 PW_FLAGS_##type(", %" #i6) ";\n}"                                           \
                 : PW_BIND_##n                                                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}), \
                   "n"(int{kTransposeB}));

#define PW_EACH_FORM(X) PW_EACH_N(X, F16) PW_EACH_N(X, BF16) PW_EACH_N(X, E4M3) PW_EACH_N(X, E5M2)
// clang-format on

template <Element kType, bool kTransposeB, int kCount>
constexpr bool kIsWgmmaForm = element_bytes(kType) <= 2 && !(is_fp8(kType) && kTransposeB) &&
                              kCount % 8 == 0 && kCount <= 128;

/// d = a * b, plus d if `accumulate`, for 32 bytes of K. `a` and `b` are matrix descriptors.
/// `a` is K-major; `b` is K-major, or N-major if `kTransposeB`. N is a multiple of 16.
template <Element kType, bool kTransposeB, int kCount>
PW_INLINE void wgmma(float (&d)[kCount], u64 a, u64 b, bool accumulate) {
  static_assert(kIsWgmmaForm<kType, kTransposeB, kCount>);
  PW_EACH_FORM(PW_WGMMA_SHARED)
}

/// The same, with `a` in registers.
template <Element kType, bool kTransposeB, int kCount>
PW_INLINE void wgmma(float (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
  static_assert(kIsWgmmaForm<kType, kTransposeB, kCount>);
  PW_EACH_FORM(PW_WGMMA_REGISTERS)
}

#undef PW_SUM

}  // namespace pagewarp::ptx
