// MXFP4 to bf16, exactly.
#pragma once

#include "device/ptx/bits.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"

namespace pagewarp::indexer {

/// A scale block is 32 channels, or 16 pairs.
inline constexpr int kBlockPairs = 16;

/// The two codes in the upper byte of each half word, as bf16 divided by 2^126. A code's sign goes
/// to bit 15 and its magnitude to bits 6 to 8, so that 0.5 comes out subnormal. `magnitudes` is
/// `signs` shifted down by 6.
PW_INLINE void spread_codes(u32 signs, u32 magnitudes, u32* pairs) {
  constexpr u32 kSigns = 0x88008800U;
  constexpr u32 kFields = 0x81C081C0U;
  const u32 both = ptx::blend_bits(kSigns, signs, magnitudes);
  pairs[0] = (both << 4) & kFields;
  pairs[1] = both & kFields;
}

/// The largest UE8M0 byte whose scale times 2^126 is finite.
inline constexpr u32 kLargestFoldedScale = 128;

/// A pair of bf16 with this exponent field.
PW_INLINE u32 power_pair(u32 exponent) { return exponent * 0x00800080U; }

PW_INLINE void multiply_block(u32 (&pairs)[kBlockPairs], u32 factor) {
  PW_UNROLL
  for (u32& pair : pairs) pair = ptx::multiply_pairs<Element::kBF16>(pair, factor);
}

/// Widens `kBlocks` scale blocks in each lane; the whole warp calls it. Pair 4i + p of a block
/// holds its channels 8i + p and 8i + p + 4. A scale byte of 255 gives NaN.
template <int kBlocks>
PW_INLINE void widen_fp4(const Vector<u32, 4> (&codes)[kBlocks], const u32 (&scales)[kBlocks],
                         u32 (&pairs)[kBlocks][kBlockPairs]) {
  u32 largest = 0;
  u32 factors[kBlocks];
  PW_UNROLL
  for (int block = 0; block < kBlocks; ++block) {
    largest = greater(largest, scales[block]);
    factors[block] = power_pair(scales[block] + 126);
    PW_UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 word = codes[block].at[i];
      spread_codes(word << 8, word << 2, &pairs[block][4 * i]);
      spread_codes(word, word >> 6, &pairs[block][(4 * i) + 2]);
    }
  }
  if (ptx::any_lane(largest > kLargestFoldedScale)) {
    PW_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const u32 scale = scales[block];
      const u32 excess = power_pair(greater(scale, kLargestFoldedScale) - 1);
      multiply_block(pairs[block], scale == 255 ? ~0U : excess);
      factors[block] = power_pair(lesser(scale, kLargestFoldedScale) + 126);
    }
  }
  PW_UNROLL
  for (int block = 0; block < kBlocks; ++block) multiply_block(pairs[block], factors[block]);
}

}  // namespace pagewarp::indexer
