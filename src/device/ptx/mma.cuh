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

}  // namespace pagewarp::ptx
