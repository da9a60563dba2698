// How tensor-core operands are spread over a warp's registers. Lane l is in quad l / 4, at place
// l % 4. A quad holds rows `quad` and `quad + 8` of A and of the accumulator.
#pragma once

#include "device/types.h"
#include "instructions/math.h"

/// Builds a function twice, and picks the vector version where the CPU has it. Products of 16-bit
/// numbers are exact in a float, so both give the same sums.
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#define PAGEWARP_SIM_VECTORISED __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define PAGEWARP_SIM_VECTORISED
#endif

namespace pagewarp::sim {

/// The K of one instruction, in units of 16 bits.
inline constexpr int kDepth = 16;

using Float8 = float __attribute__((vector_size(32), aligned(32)));

/// Reads a number from each unit of 16 bits. FP8 operands lie as 16-bit ones do, with two numbers
/// in a unit, so their product is that of the lower bytes plus that of the upper bytes.
class UnitReader {
 public:
  explicit UnitReader(Element type, int byte = 0)
      : values_(values_of(type)), shift_(8 * byte), mask_(is_fp8(type) ? 0xFF : 0xFFFF) {}

  float operator[](u32 unit) const { return values_[unit >> shift_ & mask_]; }

 private:
  const float* values_;
  int shift_;
  u32 mask_;
};

/// The two rows of A that a quad multiplies.
struct QuadRows {
  float at[2][kDepth];

  /// Fills in what the lane at `place` holds.
  void unpack(const u32* registers, int place, UnitReader values) {
    for (int r = 0; r < 4; ++r) {
      float* pair = &at[r % 2][8 * (r / 2) + 2 * place];
      pair[0] = values[registers[r] & 0xFFFF];
      pair[1] = values[registers[r] >> 16];
    }
  }
};

}  // namespace pagewarp::sim
