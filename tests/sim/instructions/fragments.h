// How tensor-core operands are spread over a warp's registers. Lane l is in quad l / 4, at place
// l % 4. A quad holds rows `quad` and `quad + 8` of A and of the accumulator.
#pragma once

#include "device/types.h"

/// Builds a function twice, and picks the vector version where the CPU has it. Products of 16-bit
/// numbers are exact in a float, so both give the same sums.
#if defined(__x86_64__) && !defined(__clang__)
#define PAGEWARP_SIM_VECTORISED __attribute__((target_clones("fma", "default")))
#else
#define PAGEWARP_SIM_VECTORISED
#endif

namespace pagewarp::sim {

/// The K of one instruction.
inline constexpr int kDepth = 16;

using Float8 = float __attribute__((vector_size(32), aligned(32)));

/// The two rows of A that a quad multiplies.
struct QuadRows {
  float at[2][kDepth];

  /// Fills in what the lane at `place` holds. `values` is from `values_of`.
  void unpack(const u32* registers, int place, const float* values) {
    for (int r = 0; r < 4; ++r) {
      float* pair = &at[r % 2][8 * (r / 2) + 2 * place];
      pair[0] = values[registers[r] & 0xFFFF];
      pair[1] = values[registers[r] >> 16];
    }
  }
};

}  // namespace pagewarp::sim
