// Conversions on the host between float and every Element, with the bits that a GPU gives.
//
// Nothing branches on a value, so the loops over rows vectorise. They are always inlined, which
// gives them the instruction set of their caller.
#pragma once

#include <bit>
#include <cstddef>
#include <cstring>
#include <type_traits>

#include "device/types.h"

namespace pagewarp {

/// The fields of a 16-bit or FP8 type.
template <Element kType>
struct FloatFormat {
  static_assert(kType != Element::kF32);
  using Code = std::conditional_t<is_fp8(kType), u8, u16>;
  static constexpr int kBits = 8 * element_bytes(kType);
  static constexpr int kExponentBits = kType == Element::kBF16   ? 8
                                       : kType == Element::kE4M3 ? 4
                                                                 : 5;
  static constexpr int kMantissaBits = kBits - 1 - kExponentBits;
  static constexpr u32 kSign = 1U << (kBits - 1);
  static constexpr u32 kNan = kSign - 1;
  /// The code of the largest finite number. e4m3 has no infinity, and one NaN of each sign.
  static constexpr u32 kLargest = kNan - (kType == Element::kE4M3 ? 1U : 1U << kMantissaBits);
  /// How many more mantissa bits a float has, and how much larger its bias is, in its own field.
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr u32 kBiasGap = (128U - (1U << (kExponentBits - 1))) << 23;
};

/// `condition ? yes : no`, which compilers do not vectorise when a side comes from a float sum.
constexpr u32 select_bits(bool condition, u32 yes, u32 no) {
  return no ^ ((yes ^ no) & (0U - static_cast<u32>(condition)));
}

/// The exact value of a code, NaN and infinity included.
template <Element kType>
constexpr float float_from_code(u32 code) {
  if constexpr (kType == Element::kF32 || kType == Element::kBF16) {
    return std::bit_cast<float>(code << (kType == Element::kF32 ? 0 : 16));
  } else {
    using Format = FloatFormat<kType>;
    constexpr u32 kLeastNormal = Format::kBiasGap + (1U << 23);
    const u32 size = code & Format::kNan;
    const u32 normal = (size << Format::kShift) + Format::kBiasGap;
    const float subnormal =
        std::bit_cast<float>(normal + (1U << 23)) - std::bit_cast<float>(kLeastNormal);
    const u32 finite = select_bits(static_cast<int>(size) < 1 << Format::kMantissaBits,
                                   std::bit_cast<u32>(subnormal), normal);
    const bool special = static_cast<int>(size) > int{Format::kLargest};
    return std::bit_cast<float>(finite | select_bits(special, 0x7F800000, 0) |
                                ((code ^ size) << (32 - Format::kBits)));
  }
}

/// Rounds to the nearest code, ties to even. FP8 saturates, and 16-bit types overflow to infinity.
/// Every NaN becomes 0x7F or 0x7FFF.
template <Element kType>
constexpr u32 code_from_float(float value) {
  const auto bits = std::bit_cast<u32>(value);
  if constexpr (kType == Element::kF32) {
    return bits;
  } else {
    using Format = FloatFormat<kType>;
    const u32 size = bits & 0x7FFFFFFF;
    const u32 to_even = (1U << (Format::kShift - 1)) - 1 + ((size >> Format::kShift) & 1);
    u32 code = (size - Format::kBiasGap + to_even) >> Format::kShift;
    if constexpr (kType != Element::kBF16) {
      // Adding a number whose last place is the subnormal step rounds to that step.
      constexpr u32 kRounder = Format::kBiasGap + (u32{Format::kShift + 1} << 23);
      const float sum = std::bit_cast<float>(size) + std::bit_cast<float>(kRounder);
      code = select_bits(size < Format::kBiasGap + (1U << 23), std::bit_cast<u32>(sum) - kRounder,
                         lesser(code, Format::kLargest + (is_fp8(kType) ? 0 : 1)));
    }
    return select_bits(size > 0x7F800000, Format::kNan,
                       code | ((bits ^ size) >> (32 - Format::kBits)));
  }
}

/// The largest finite number of a 16-bit or FP8 type.
template <Element kType>
constexpr float kLargestFinite = float_from_code<kType>(FloatFormat<kType>::kLargest);

template <Element kType>
[[gnu::always_inline]] inline void widen_row(const u8* __restrict from, int count,
                                             float* __restrict to) {
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    typename FloatFormat<kType>::Code code;
    std::memcpy(&code, from + (i * sizeof(code)), sizeof(code));
    to[i] = float_from_code<kType>(code);
  }
}

template <Element kType>
[[gnu::always_inline]] inline void narrow_row(const float* __restrict from, int count,
                                              u8* __restrict to) {
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    const auto code =
        static_cast<typename FloatFormat<kType>::Code>(code_from_float<kType>(from[i]));
    std::memcpy(to + (i * sizeof(code)), &code, sizeof(code));
  }
}

/// Reads `count` adjacent elements, at any alignment. The two rows must not overlap.
[[gnu::always_inline]] inline void widen_row(Element type, const u8* from, int count, float* to) {
  switch (type) {
    case Element::kF16:
      widen_row<Element::kF16>(from, count, to);
      break;
    case Element::kBF16:
      widen_row<Element::kBF16>(from, count, to);
      break;
    case Element::kE4M3:
      widen_row<Element::kE4M3>(from, count, to);
      break;
    case Element::kE5M2:
      widen_row<Element::kE5M2>(from, count, to);
      break;
    case Element::kF32:
      std::memcpy(to, from, count * sizeof(float));
      break;
  }
}

/// Writes `count` adjacent elements, at any alignment. The two rows must not overlap.
[[gnu::always_inline]] inline void narrow_row(Element type, const float* from, int count, u8* to) {
  switch (type) {
    case Element::kF16:
      narrow_row<Element::kF16>(from, count, to);
      break;
    case Element::kBF16:
      narrow_row<Element::kBF16>(from, count, to);
      break;
    case Element::kE4M3:
      narrow_row<Element::kE4M3>(from, count, to);
      break;
    case Element::kE5M2:
      narrow_row<Element::kE5M2>(from, count, to);
      break;
    case Element::kF32:
      std::memcpy(to, from, count * sizeof(float));
      break;
  }
}

}  // namespace pagewarp
