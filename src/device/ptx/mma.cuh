// Warp-wide matrix instructions (sm_80 and later). All 32 lanes must call them together.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/types.h"

namespace pagewarp::ptx {

/// Loads four 8x8 matrices of 16-bit elements. Lanes 8i..8i+7 give the rows of matrix i.
PW_INLINE void load_matrices(u32 (&out)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

PW_INLINE void load_matrices_transposed(u32 (&out)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

/// The inverse of `load_matrices` (sm_90).
PW_INLINE void store_matrices(SharedAddress row, const u32 (&in)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
}

PW_INLINE void store_matrices_transposed(SharedAddress row, const u32 (&in)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
}

/// d[0..3] += a * b, for a 16x16 `a` and a 16x8 `b` of a 16-bit type.
template <Element kType>
PW_INLINE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  static_assert(element_bytes(kType) == 2);
#define PW_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == Element::kF16) {
    PW_MMA("f16");
  } else {
    PW_MMA("bf16");
  }
#undef PW_MMA
}

/// The same for a 16x32 `a` and a 32x8 `b` of signed bytes, which lie as pairs of them would.
PW_INLINE void mma_int8(int* d, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Compilers before CUDA 12.5 know only the form that takes positions in any order.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205
#define PW_MMA_SP "mma.sp::ordered_metadata"
#else
#define PW_MMA_SP "mma.sp"
#endif

/// d[0..3] += a * b, for a 16x32 `a` that keeps two of every four columns and a 32x8 `b`.
///
/// A lane is at place lane % 4 of quad lane / 4. The survivors lie as a dense 16x16 `a` does, and
/// b[r] holds rows 8 * r + 2 * place and the next. A nibble of `positions` holds the columns of two
/// survivors, the lesser in its lower half. Places 2 * kSelector and the next give them, for 16
/// columns each: those of row quad in the lower 16 bits, and those of row quad + 8 in the upper.
template <Element kType, int kSelector>
PW_INLINE void mma_sparse(float* d, const u32 (&a)[4], const u32 (&b)[4], u32 positions) {
  static_assert(element_bytes(kType) == 2 && (kSelector == 0 || kSelector == 1));
#define PW_MMA(type)                                                                             \
  asm(PW_MMA_SP                                                                                  \
      ".sync.aligned.m16n8k32.row.col.f32." type "." type                                        \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),  \
        "r"(positions), "n"(kSelector))
  if constexpr (kType == Element::kF16) {
    PW_MMA("f16");
  } else {
    PW_MMA("bf16");
  }
#undef PW_MMA
}

#undef PW_MMA_SP

}  // namespace pagewarp::ptx
