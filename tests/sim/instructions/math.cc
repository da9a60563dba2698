#include "instructions/math.h"

#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "machine/fault.h"

namespace pagewarp::sim {
namespace {

constexpr u16 kCanonicalNan = 0x7FFF;

/// A sign, an exponent and a fraction, with IEEE's subnormals, infinities and NaNs.
struct Format {
  int exponent_bits;
  int fraction_bits;

  [[nodiscard]] constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] constexpr u32 sign() const { return 1U << (exponent_bits + fraction_bits); }
  [[nodiscard]] constexpr u32 infinity() const { return sign() - (1U << fraction_bits); }
};

constexpr Format kF16{5, 10};
constexpr Format kBF16{8, 7};

float magnitude_of(Format format, u32 bits) {
  if (bits > format.infinity()) return std::numeric_limits<float>::quiet_NaN();
  if (bits == format.infinity()) return std::numeric_limits<float>::infinity();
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
u32 round_magnitude(Format format, u32 float_bits) {
  const int float_exponent = greater(static_cast<int>(float_bits >> 23), 1);
  const u32 significand = float_bits - ((float_exponent - 1) << 23);
  const int exponent = float_exponent - 127 + format.bias();
  const int dropped = lesser(23 - format.fraction_bits + greater(1 - exponent, 0), 31);
  const u32 kept =
      (significand + (1U << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
  return lesser((greater(exponent - 1, 0) << format.fraction_bits) + kept, format.infinity());
}

}  // namespace

const float* values_of(Element type) {
  static const std::vector<float> f16 = make_table(kF16);
  static const std::vector<float> bf16 = make_table(kBF16);
  if (element_bytes(type) != 2) fail("8-bit types are not modelled");
  return type == Element::kF16 ? f16.data() : bf16.data();
}

u16 round_to(Element type, float value) {
  if (std::isnan(value)) return kCanonicalNan;
  const Format format = type == Element::kF16 ? kF16 : kBF16;
  const u32 magnitude = round_magnitude(format, std::bit_cast<u32>(std::fabs(value)));
  return static_cast<u16>(std::signbit(value) ? magnitude | format.sign() : magnitude);
}

}  // namespace pagewarp::sim
