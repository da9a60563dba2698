// From records in shared memory to the A operands of wgmma and mma.sync.
//
// A code is put in the mantissa of a power of two whose last place is 1. Taking off the zero point
// is then exact, so each weight is (code - zero) * scale, rounded once.
#pragma once

#include "device/ptx/bits.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "gemm/kernels/packed_layout.h"
#include "gemm/kernels/problem.h"

namespace pagewarp::gemm {

/// A thread's share of 64 of a record's depth, or of a sparse record's survivors, as it is stored.
class PackedHalf {
 public:
  static constexpr int kDepth = kRecordDepth / 2;
  static constexpr int kSlices = kDepth / 16;

  /// `thread` counts the 128 that multiply the slab.
  PW_INLINE void load(ptx::SharedAddress record, int half, int thread) {
    PW_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      codes_[i] = ptx::load_shared<Vector<u32, 4>>(record + (((half * kChunks) + i) * kChunkBytes) +
                                                   (thread * 16));
    }
    if (half == 1 && kConfig.form.group == kRecordDepth)
      return;  // It keeps the first half's terms.
    PW_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      const int term = (((half * kGroups) + i) * kSlabChannels) + ((thread >> 2) * 2);
      scales_[i] = ptx::load_shared<u32>(record + kScales + (term * 2));
      if constexpr (kConfig.form.zero_points) {
        zeros_[i] = ptx::load_shared<u16>(record + kZeros + term);
      }
    }
  }

  /// The operand of one slice of 16 of the depth.
  PW_INLINE void unpack(int slice, u32 (&operand)[4]) const {
    const int group = slice * kGroups / kSlices;
    PW_UNROLL
    for (int i = 0; i < 4; ++i) {
      const bool lower_row = i % 2 == 1;
      const int bit = ((slice * 4) + i) * kBits;
      const u32 codes = codes_[bit / 64].at[bit / 16 % 4] >> (bit % 16);
      const u32 scale = ptx::permute_bytes(scales_[group], 0, lower_row ? 0x3232 : 0x1010);
      operand[i] = ptx::multiply_pairs<kType>(less_zero(codes, group, lower_row), scale);
    }
  }

 private:
  static constexpr Element kType = element_of(kConfig.form.type);
  static constexpr int kBits = RecordLayout::of(kConfig.form).bits();
  static constexpr int kScales = RecordLayout::of(kConfig.form).scales();
  static constexpr int kZeros = RecordLayout::of(kConfig.form).zeros();
  static constexpr int kChunks = kBits / 4;
  static constexpr int kGroups =
      ceil_div(RecordLayout::of(kConfig.form).sparse() ? kRecordDepth : kDepth, kConfig.form.group);
  /// Pairs of 1024 or 128.
  static constexpr u32 kPower = kType == Element::kF16 ? 0x64006400U : 0x43004300U;
  static constexpr u32 kCodeMask = ((1U << kBits) - 1) * 0x10001U;
  static constexpr u32 kMiddle = (1U << (kBits - 1)) * 0x10001U;

  /// Bytes 0 and 2, less 128, in bf16. Its mantissa has 7 bits, so the eighth picks between taking
  /// off 256 and 128.
  static PW_INLINE u32 centred_bytes(u32 word) {
    return ptx::subtract_pairs<kType>(ptx::and_or(word, 0x007F007FU, kPower),
                                      ptx::and_or(~word, 0x00800080U, kPower));
  }

  [[nodiscard]] PW_INLINE u32 less_zero(u32 codes, int group, bool lower_row) const {
    u32 zero = kPower | kMiddle;
    if constexpr (kConfig.form.zero_points) {
      zero = ptx::permute_bytes(zeros_[group], kPower, lower_row ? 0x5151 : 0x5050);
    }
    if constexpr (kType == Element::kF16 || kBits == 4) {
      return ptx::subtract_pairs<kType>(ptx::and_or(codes, kCodeMask, kPower), zero);
    } else if constexpr (kConfig.form.zero_points) {
      return ptx::subtract_pairs<kType>(centred_bytes(codes), centred_bytes(zero));
    } else {
      return centred_bytes(codes);
    }
  }

  Vector<u32, 4> codes_[kChunks];
  u32 scales_[kGroups];
  u32 zeros_[kGroups];
};

}  // namespace pagewarp::gemm
