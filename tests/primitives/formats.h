// The narrow floating-point formats, from their definitions. Neither the library nor the simulator
// shares this code.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <ranges>

#include "device/types.h"

namespace pagewarp::test {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Format {
  const char* name;
  Element type;
  int fraction_bits;
  int bias;
  u32 largest;  ///< The code of the largest finite number.
  u32 sign;

  [[nodiscard]] bool is_finite(u32 code) const { return (code & ~sign) <= largest; }

  [[nodiscard]] double value(u32 code) const {
    if (code >= sign) return -value(code - sign);
    if (is_finite(code)) return unbounded(code);
    return code == largest + 1 && type != Element::kE4M3 ? kInfinity : kNan;
  }

  /// The nearest code, or the even one of two. FP8 saturates.
  [[nodiscard]] u32 code(double number) const {
    if (std::isnan(number)) return sign - 1;
    if (std::signbit(number)) return sign | code(-number);
    const auto stays = [&](u32 below) {
      const double tie = tie_above(below);
      return number < tie || (number == tie && below % 2 == 0);
    };
    const auto codes = std::views::iota(0U, is_fp8(type) ? largest : largest + 1);
    return static_cast<u32>(std::ranges::partition_point(codes, std::not_fn(stays)) -
                            codes.begin());
  }

  /// Halfway from a positive code to the next.
  [[nodiscard]] double tie_above(u32 code) const {
    return (unbounded(code) + unbounded(code + 1)) / 2;
  }

 private:
  /// As if no code were set aside for infinity and NaN.
  [[nodiscard]] double unbounded(u32 code) const {
    const u32 one = 1U << fraction_bits;
    const int exponent = static_cast<int>(code / one);
    return exponent == 0 ? std::ldexp(code, 1 - bias - fraction_bits)
                         : std::ldexp(one + (code % one), exponent - bias - fraction_bits);
  }
};

inline constexpr Format kF16{"f16", Element::kF16, 10, 15, 0x7BFF, 0x8000};
inline constexpr Format kBF16{"bf16", Element::kBF16, 7, 127, 0x7F7F, 0x8000};
inline constexpr Format kE4M3{"e4m3", Element::kE4M3, 3, 7, 0x7E, 0x80};
inline constexpr Format kE5M2{"e5m2", Element::kE5M2, 2, 15, 0x7B, 0x80};

inline constexpr std::array kWideFormats{kF16, kBF16};
inline constexpr std::array kFp8Formats{kE4M3, kE5M2};
inline constexpr std::array kFormats{kF16, kBF16, kE4M3, kE5M2};

}  // namespace pagewarp::test
