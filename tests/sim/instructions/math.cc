#include "instructions/math.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "sim/calls.h"

namespace pagewarp::sim {
namespace {

/// A sign, an exponent and a fraction, with IEEE's subnormals.
struct Format {
  int exponent_bits;
  int fraction_bits;
  u32 largest;        ///< The bits of the largest finite number.
  bool has_infinity;  ///< It follows `largest`. All other magnitudes above that are NaN.

  [[nodiscard]] constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] constexpr u32 sign() const { return 1U << (exponent_bits + fraction_bits); }
};

/// By Element.
constexpr std::array<Format, 4> kFormats{
    {{5, 10, 0x7BFF, true}, {8, 7, 0x7F7F, true}, {4, 3, 0x7E, false}, {5, 2, 0x7B, true}}};

float magnitude_of(Format format, u32 bits) {
  if (format.has_infinity && bits == format.largest + 1)
    return std::numeric_limits<float>::infinity();
  if (bits > format.largest) return std::numeric_limits<float>::quiet_NaN();
  const int exponent = greater(static_cast<int>(bits >> format.fraction_bits), 1);
  const u32 significand = bits - ((exponent - 1) << format.fraction_bits);
  return std::ldexp(static_cast<float>(significand),
                    exponent - format.bias() - format.fraction_bits);
}

std::vector<float> make_table(Format format) {
  std::vector<float> table(std::size_t{2} * format.sign());
  for (u32 bits = 0; bits < format.sign(); ++bits) {
    table[bits] = magnitude_of(format, bits);
    table[bits | format.sign()] = -table[bits];
  }
  return table;
}

/// To nearest even. A carry out of the fraction raises the exponent, as it should.
[[gnu::always_inline]] inline u32 round_magnitude(Format format, u32 float_bits) {
  const int float_exponent = greater(static_cast<int>(float_bits >> 23), 1);
  const u32 significand = float_bits - ((float_exponent - 1) << 23);
  const int exponent = float_exponent - 127 + format.bias();
  const int dropped = lesser(23 - format.fraction_bits + greater(1 - exponent, 0), 31);
  const u32 kept =
      (significand + (1U << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
  return (greater(exponent - 1, 0) << format.fraction_bits) + kept;
}

template <Element kType>
u32 round_as(float value) {
  constexpr Format kFormat = kFormats[static_cast<int>(kType)];
  if (std::isnan(value)) return kFormat.sign() - 1;
  const u32 magnitude = lesser(round_magnitude(kFormat, std::bit_cast<u32>(std::fabs(value))),
                               is_fp8(kType) ? kFormat.largest : kFormat.largest + 1);
  return magnitude | (std::signbit(value) ? kFormat.sign() : 0);
}

template <Element kType>
u32 round_pair_as(float low, float high) {
  return round_as<kType>(low) | round_as<kType>(high) << (8 * element_bytes(kType));
}

/// a * b + c for narrow numbers, with the last bit set if inexact, so that rounding it again to a
/// narrow type gives what rounding once would.
float fma_to_odd(double a, double b, double c) {
  const double product = a * b;
  const double sum = product + c;
  const auto nearest = static_cast<float>(sum);
  const double part_of_c = sum - product;
  const double error = (sum - nearest) + ((product - (sum - part_of_c)) + (c - part_of_c));
  if (error == 0 || !std::isfinite(nearest) || std::bit_cast<u32>(nearest) % 2 != 0) return nearest;
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  return std::nextafter(nearest, error > 0 ? kInfinity : -kInfinity);
}

/// By Element.
const std::array kTables{make_table(kFormats[0]), make_table(kFormats[1]), make_table(kFormats[2]),
                         make_table(kFormats[3])};

}  // namespace

const float* values_of(Element type) { return kTables[static_cast<int>(type)].data(); }

float value_of(Element type, u16 bits) { return values_of(type)[bits]; }

u32 round_pair(Element type, float low, float high) {
  if (type == Element::kF16) return round_pair_as<Element::kF16>(low, high);
  if (type == Element::kBF16) return round_pair_as<Element::kBF16>(low, high);
  return type == Element::kE4M3 ? round_pair_as<Element::kE4M3>(low, high)
                                : round_pair_as<Element::kE5M2>(low, high);
}

u32 fma_pairs(Element type, u32 a, u32 b, u32 c) {
  const float* values = values_of(type);
  return round_pair(type, fma_to_odd(values[a & 0xFFFF], values[b & 0xFFFF], values[c & 0xFFFF]),
                    fma_to_odd(values[a >> 16], values[b >> 16], values[c >> 16]));
}

}  // namespace pagewarp::sim
