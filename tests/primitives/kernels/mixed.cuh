// The integer and sparse forms of mma.sync. Row r of the input is a register of every thread.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "kernels/args.h"

namespace pagewarp::test {

/// The second selector's positions are the last row.
template <Element kType>
PW_INLINE void multiply_twice(const u32 (&a)[4], const u32 (&b)[4], const u32* positions,
                              u32* out) {
  float d[2][4] = {{1, 1, 1, 1}, {1, 1, 1, 1}};
  ptx::mma_sparse<kType, 0>(d[0], a, b, ptx::load_global(positions));
  ptx::mma_sparse<kType, 1>(d[1], a, b, ptx::load_global(positions + kThreads));
  for (int i = 0; i < 8; ++i)
    ptx::store_global(out + (i * kThreads), ptx::bits_of(d[i / 4][i % 4]));
}

PW_KERNEL(mixed_cases, kThreads, 1, Args) {
  ptx::wait_for_previous_kernel();
  const u32* in = args.in + ptx::thread_index();
  u32* out = args.out + ptx::thread_index();
  u32 a[4];
  u32 b[4];
  for (int r = 0; r < 4; ++r) {
    a[r] = ptx::load_global(in + (r * kThreads));
    b[r] = ptx::load_global(in + ((4 + r) * kThreads));
  }
  if (args.which == Case::kMmaInt8) {
    int d[4] = {1 << 30, 1 << 30, 1 << 30, 1 << 30};
    ptx::mma_int8(d, a, b[0], b[1]);
    for (int i = 0; i < 4; ++i) ptx::store_global(out + (i * kThreads), static_cast<u32>(d[i]));
  } else if (args.type == Element::kF16) {
    multiply_twice<Element::kF16>(a, b, in + (8 * kThreads), out);
  } else {
    multiply_twice<Element::kBF16>(a, b, in + (8 * kThreads), out);
  }
}

}  // namespace pagewarp::test
