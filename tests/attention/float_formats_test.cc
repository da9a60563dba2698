// The host's conversions against the definitions of the formats, in float64.
#include "core/float_formats.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>
#include <vector>

namespace pagewarp {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Definition {
  const char* name;
  Element type;
  int mantissa_bits;
  int bias;
  double largest;

  [[nodiscard]] int bytes() const { return element_bytes(type); }
  [[nodiscard]] u32 sign() const { return 1U << ((8 * bytes()) - 1); }

  [[nodiscard]] double value_of(u32 code) const {
    const int exponent = static_cast<int>((code % sign()) >> mantissa_bits);
    const u32 mantissa = code % (1U << mantissa_bits);
    double size = std::ldexp(mantissa + (exponent > 0 ? 1U << mantissa_bits : 0),
                             std::max(exponent, 1) - bias - mantissa_bits);
    if (size > largest) size = mantissa == 0 ? kInfinity : std::nan("");
    return code >= sign() ? -size : size;
  }

  [[nodiscard]] double nearest_to(double value) const {
    const int exponent = std::clamp(std::ilogb(value), 1 - bias, 128);
    const double step = std::ldexp(1, exponent - mantissa_bits);
    const double rounded = std::nearbyint(value / step) * step;
    if (std::abs(rounded) <= largest) return rounded;
    return std::copysign(is_fp8(type) ? largest : kInfinity, value);
  }
};

bool same(double a, double b) {
  return (std::isnan(a) && std::isnan(b)) || (a == b && std::signbit(a) == std::signbit(b));
}

class FloatFormats : public testing::TestWithParam<Definition> {
 protected:
  const Definition format = GetParam();
};

TEST_P(FloatFormats, EveryCodeWidensExactly) {
  const int count = static_cast<int>(2 * format.sign());
  std::vector<u8> codes(count * format.bytes());
  for (int code = 0; code < count; ++code) {
    std::memcpy(&codes[code * format.bytes()], &code, format.bytes());
  }
  std::vector<float> values(count);
  widen_row(format.type, codes.data(), count, values.data());
  for (int code = 0; code < count; ++code) {
    ASSERT_PRED2(same, values[code], format.value_of(code)) << "code " << code;
  }
}

// Every number of a format, and every midpoint of two, is a float that ends in 12 zero bits.
TEST_P(FloatFormats, RoundsRightAtAndBesideEveryNumberAndMidpoint) {
  std::vector<float> values;
  for (u32 high = 0; high < 1U << 20; ++high) {
    for (const int low : {-1, 0, 1}) values.push_back(std::bit_cast<float>((high << 12) + low));
  }
  std::vector<u8> codes(values.size() * format.bytes());
  narrow_row(format.type, values.data(), static_cast<int>(values.size()), codes.data());
  for (std::size_t i = 0; i < values.size(); ++i) {
    u32 code = 0;
    std::memcpy(&code, &codes[i * format.bytes()], format.bytes());
    const bool right = std::isnan(values[i])
                           ? code == format.sign() - 1
                           : same(format.value_of(code), format.nearest_to(values[i]));
    ASSERT_TRUE(right) << std::hexfloat << values[i] << " became code " << code;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, FloatFormats,
                         testing::Values(Definition{"f16", Element::kF16, 10, 15, 65504},
                                         Definition{"bf16", Element::kBF16, 7, 127, 0x1.FEp127},
                                         Definition{"e4m3", Element::kE4M3, 3, 7, 448},
                                         Definition{"e5m2", Element::kE5M2, 2, 15, 57344}),
                         [](const auto& each) { return std::string(each.param.name); });

TEST(FloatRows, AnyLengthAndAlignmentTouchesOnlyTheRow) {
  for (const Element type :
       {Element::kF16, Element::kBF16, Element::kE4M3, Element::kE5M2, Element::kF32}) {
    for (int count = 0; count < 70; ++count) {
      std::vector<float> values(count + 1, -99);
      for (int i = 0; i < count; ++i) values[i] = static_cast<float>((i % 15) - 7);
      std::vector<u8> stored((count * element_bytes(type)) + 2, 0xAB);
      std::vector<float> back(count + 1, -99);
      narrow_row(type, values.data(), count, &stored[1]);
      widen_row(type, &stored[1], count, back.data());
      ASSERT_EQ(back, values);
      ASSERT_TRUE(stored.front() == 0xAB && stored.back() == 0xAB);
    }
  }
}

}  // namespace
}  // namespace pagewarp
