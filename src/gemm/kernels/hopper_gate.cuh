// A gate in the epilogue. A warpgroup's two slabs are the same 64 channels of the two halves of the
// weights, so each thread has both factors of its outputs.
#pragma once

#include "device/activation.cuh"
#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/types.h"
#include "gemm/kernels/hopper_epilogue.cuh"
#include "gemm/kernels/hopper_stages.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

static_assert(!kGated || (kSlabs == 2 && !kTokenRows));

/// The first channel of a slab of the tile. What lies past the end of its half is dropped later.
PW_INLINE int gated_channel(const Problem& problem, const Work& work, int slab) {
  return ((work.first_channel + (slab % 2 * problem.channels)) >> 1) + (slab / 2 * 64);
}

PW_INLINE float activate(float x) {
  if constexpr (kConfig.form.fusion.gate == Gate::kSilu) return silu(x);
  return kConfig.form.fusion.gate == Gate::kGelu ? gelu(x) : gelu_tanh(x);
}

/// Both factors are rounded first, as they would be on their way through memory.
PW_INLINE u32 gated_pair(const float* gate_sums, const float* up_sums) {
  constexpr Element kType = kConfig.form.out_type;
  float gates[2];
  float ups[2];
  unpack_pair<kType>(ptx::pack<kType>(gate_sums[0], gate_sums[1]), gates);
  unpack_pair<kType>(ptx::pack<kType>(up_sums[0], up_sums[1]), ups);
  return ptx::pack<kType>(activate(gates[0]) * ups[0], activate(gates[1]) * ups[1]);
}

template <class Sums>
PW_INLINE void write_gated(Problem problem, Work work, StagedRows rows, const Sums& sums) {
  problem.channels >>= 1;
  work.first_channel >>= 1;
  rows.write(problem, work, [&](int column, u32* pairs) {
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int i = (column / 2) + (2 * half);
      pairs[half] = gated_pair(&sums[0][i], &sums[1][i]);
    }
  });
}

}  // namespace pagewarp::gemm
