// The exact instructions on narrow formats, and src/device/convert.cuh, which is built on them.
#include <string>

#include "primitives/numbers.h"

namespace pagewarp::test {
namespace {

constexpr int kFirstFp8Arch = 89;
constexpr u32 kPairs = 1 << 16;

/// Runs with the features of sm_80, and again with those of the device.
class Convert : public NumberTest, public testing::WithParamInterface<bool> {
 protected:
  void SetUp() override {
    NumberTest::SetUp();
    if (GetParam()) limit_features_to(80);
  }
};

INSTANTIATE_TEST_SUITE_P(, Convert, testing::Bool(), [](const auto& test) {
  return std::string(test.param ? "AsSm80" : "AsTheDevice");
});

class Fp8Instructions : public NumberTest {
 protected:
  void SetUp() override {
    NumberTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (device().limits().arch < kFirstFp8Arch) GTEST_SKIP() << "these instructions need sm_89";
  }
};

using Pairs = NumberTest;

u32 half_of(u32 word, u32 half) { return word >> (16 * half) & 0xFFFF; }

/// Every 16 bits in each half of `a`, beside other bits. `b` says which half.
std::vector<Operands> every_half() {
  return operands_from(2 * kPairs, [](u32 i) {
    const u32 half = i / kPairs;
    return Operands{
        std::rotl(scrambled(static_cast<int>(i)) << 16 | i % kPairs, 16 * static_cast<int>(half)),
        half};
  });
}

/// Pairs of floats. Each of these is in both places, with both signs: every number of the format,
/// every tie, the floats beside both, and a sweep from float's subnormals to its NaNs.
std::vector<Operands> roundings(const Format& format) {
  Words floats{0x00000001, 0x007FFFFF, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FFFFFFF};
  for (u32 code = 0; code <= format.largest; ++code) {
    for (const u32 bits : {float_bits(format.value(code)), float_bits(format.tie_above(code))})
      floats.insert(floats.end(), {greater(bits, 1U) - 1, bits, bits + 1});
  }
  for (u32 top = 0; top < 1U << 13; ++top)
    floats.push_back(top << 18 | scrambled(static_cast<int>(top)) >> 14);
  const auto signed_float = [&](u32 i) { return floats[i / 2 % floats.size()] | i << 31; };
  return operands_from(2 * floats.size(),
                       [&](u32 i) { return Operands{signed_float(i), signed_float(i + 101)}; });
}

std::function<u32(Operands)> rounded_pair(const Format& format) {
  return [format](Operands in) {
    return format.code(float_value(in.a)) | format.code(float_value(in.b))
                                                << (8 * element_bytes(format.type));
  };
}

// The other tests trust `Format`.
TEST(Formats, HaveTheirWellKnownValues) {
  EXPECT_EQ(kF16.value(kF16.largest), 65504);
  EXPECT_EQ(kBF16.value(0xC049), -3.140625);
  EXPECT_EQ(kE4M3.value(kE4M3.largest), 448);
  EXPECT_EQ(kE4M3.value(1), 0x1p-9);
  EXPECT_TRUE(std::isnan(kE4M3.value(0x7F)));
  EXPECT_EQ(kE5M2.value(kE5M2.largest), 57344);
  EXPECT_EQ(kE5M2.value(1), 0x1p-16);
  EXPECT_EQ(kE5M2.value(0xFC), -kInfinity);
  EXPECT_EQ(kF16.code(65520), 0x7C00);
  EXPECT_EQ(kE4M3.code(17), 0x58);
  EXPECT_EQ(kE4M3.code(19), 0x5A);
  EXPECT_EQ(kE5M2.code(-kInfinity), 0xFB);
}

TEST_F(Pairs, FloatFromEveryF16) {
  EXPECT_TRUE(obeys({.which = Case::kFloatFromF16}, every_half(), [](Operands in, u32 result) {
    return is_float(result, kF16.value(half_of(in.a, in.b)));
  }));
}

TEST_F(Pairs, MultiplyRoundsOnceAndKeepsSubnormals) {
  const auto inputs = operands_from(kPairs, [](u32 i) {
    const int index = static_cast<int>(2 * i);
    return Operands{scrambled(index) << 16 | i, scrambled(index + 1)};
  });
  for (const Format& format : kWideFormats) {
    EXPECT_TRUE(gives({.which = Case::kMultiplyPairs, .type = format.type}, inputs,
                      [&](Operands in) {
                        const auto product = [&](u32 half) {
                          return format.code(format.value(half_of(in.a, half)) *
                                             format.value(half_of(in.b, half)));
                        };
                        return product(0) | product(1) << 16;
                      }))
        << format.name;
  }
}

// With exponents this close, a double holds every result exactly.
TEST_F(Pairs, FmaAndSubtractRoundOnce) {
  const auto inputs = operands_from(kPairs, [](u32 i) {
    const auto pair = [&](u32 j) {
      return (scrambled(static_cast<int>((3 * i) + j)) & 0x87FF87FF) | 0x38003800;
    };
    return Operands{pair(0), pair(1), pair(2)};
  });
  for (const Format& format : kWideFormats) {
    for (const Case which : {Case::kFmaPairs, Case::kSubtractPairs}) {
      const auto result = [&](Operands in, u32 half) {
        const double a = format.value(half_of(in.a, half));
        const double b = format.value(half_of(in.b, half));
        const double c = format.value(half_of(in.c, half));
        return format.code(which == Case::kFmaPairs ? (a * b) + c : a - b);
      };
      EXPECT_TRUE(gives({.which = which, .type = format.type}, inputs, [&](Operands in) {
        return result(in, 0) | result(in, 1) << 16;
      })) << format.name;
    }
  }
}

TEST_F(Pairs, AndOr) {
  const std::vector<Operands> every_combination{{0xF0F0F0F0, 0xCCCCCCCC, 0xAAAAAAAA}};
  EXPECT_TRUE(gives({.which = Case::kAndOr}, every_combination,
                    [](Operands in) { return (in.a & in.b) | in.c; }));
}

TEST_F(Pairs, BlendBits) {
  const auto inputs = operands_from(kPairs, [](u32 i) {
    const int index = static_cast<int>(3 * i);
    return Operands{scrambled(index), scrambled(index + 1), scrambled(index + 2)};
  });
  EXPECT_TRUE(gives({.which = Case::kBlendBits}, inputs,
                    [](Operands in) { return (in.b & in.a) | (in.c & ~in.a); }));
}

TEST_F(Pairs, ReluKeepsNan) {
  const auto inputs = operands_from(kPairs, [](u32 i) { return Operands{i << 16}; });
  EXPECT_TRUE(obeys({.which = Case::kRelu}, inputs, [](Operands in, u32 result) {
    return is_float(result, float_value(in.a) <= 0 ? 0 : float_value(in.a));
  }));
}

TEST_F(Pairs, SaturatedProductKeepsSubnormalsAndDropsNan) {
  const auto inputs = operands_from(kPairs, [](u32 i) { return Operands{i << 16}; });
  EXPECT_TRUE(obeys({.which = Case::kMultiplySaturated}, inputs, [](Operands in, u32 result) {
    const double product = float_value(in.a) * 0x1p126;
    return is_float(result, product > 0 ? std::min(product, 1.0) : 0);
  }));
}

TEST_F(Pairs, PermuteBytesWithEverySelector) {
  const auto inputs = operands_from(kPairs, [](u32 selector) {
    const int index = static_cast<int>(2 * selector);
    return Operands{scrambled(index), scrambled(index + 1), selector};
  });
  EXPECT_TRUE(gives({.which = Case::kPermuteBytes}, inputs, [](Operands in) {
    const auto source = std::bit_cast<std::array<u8, 8>>(std::array{in.a, in.b});
    std::array<u8, 4> bytes{};
    for (int i = 0; i < 4; ++i) {
      const u32 nibble = in.c >> (4 * i) & 0xF;
      const u8 sign = source[nibble % 8] >= 0x80 ? 0xFF : 0;
      bytes[i] = nibble < 8 ? source[nibble] : sign;
    }
    return std::bit_cast<u32>(bytes);
  }));
}

TEST_F(Fp8Instructions, F16PairFromEveryE4M3Pair) {
  const auto inputs = operands_from(kPairs, [](u32 pair) { return Operands{pair}; });
  EXPECT_TRUE(
      gives({.which = Case::kF16PairFromE4M3, .type = Element::kE4M3}, inputs, [](Operands in) {
        return kF16.code(kE4M3.value(in.a & 0xFF)) | kF16.code(kE4M3.value(in.a >> 8)) << 16;
      }));
}

// Convert.RoundToFp8 expects the same bytes of the same floats.
TEST_F(Fp8Instructions, PackRoundsToNearestEvenAndSaturates) {
  for (const Format& format : kFp8Formats) {
    EXPECT_TRUE(gives({.which = Case::kPackFp8, .type = format.type}, roundings(format),
                      rounded_pair(format)))
        << format.name;
  }
}

TEST_P(Convert, RoundToFp8) {
  for (const Format& format : kFp8Formats) {
    EXPECT_TRUE(gives({.which = Case::kRoundToFp8, .type = format.type}, roundings(format),
                      rounded_pair(format)))
        << format.name;
  }
}

TEST_P(Convert, RoundPairToFp8) {
  for (const Format& format : kFp8Formats) {
    EXPECT_TRUE(gives({.which = Case::kRoundPair, .type = format.type}, roundings(format),
                      rounded_pair(format)))
        << format.name;
  }
}

// What a code of NaN or infinity becomes is left open, but it must not disturb its neighbour.
TEST_P(Convert, WidenEveryPairInBothHalves) {
  const auto inputs = every_half();
  for (const Format& from : kFp8Formats) {
    for (const Format& to : kWideFormats) {
      const Words widened = words_from(256, [&](int code) { return to.code(from.value(code)); });
      const Case which = to.type == Element::kF16 ? Case::kWidenToF16 : Case::kWidenToBF16;
      EXPECT_TRUE(obeys({.which = which, .type = from.type}, inputs,
                        [&](Operands in, u32 result) {
                          const auto is_right = [&](u32 place) {
                            const u32 code = half_of(in.a, in.b) >> (8 * place) & 0xFF;
                            return !from.is_finite(code) || half_of(result, place) == widened[code];
                          };
                          return is_right(0) && is_right(1);
                        }))
          << from.name << " to " << to.name;
    }
  }
}

TEST_P(Convert, ToFloatsKeepsTheOrder) {
  for (const Format& format : kFormats) {
    const int bits = 8 * element_bytes(format.type);
    const auto inputs = operands_from(4096, [&](u32 i) {
      const int index = static_cast<int>(2 * i);
      return Operands{scrambled(index), scrambled(index + 1), i % (64 / bits)};
    });
    EXPECT_TRUE(obeys({.which = Case::kToFloats, .type = format.type}, inputs,
                      [&](Operands in, u32 result) {
                        const auto code =
                            static_cast<u32>((u64{in.b} << 32 | in.a) >> (bits * in.c)) %
                            (1U << bits);
                        return (is_fp8(format.type) && !format.is_finite(code)) ||
                               is_float(result, format.value(code));
                      }))
        << format.name;
  }
  EXPECT_TRUE(gives({.which = Case::kToFloats, .type = Element::kF32}, {{5, 6, 0}, {5, 6, 1}},
                    [](Operands in) { return 5 + in.c; }));
}

TEST_P(Convert, FromFloatsKeepsTheOrder) {
  constexpr double kFirst = -2.125;
  constexpr double kStep = 0.8125;
  const auto inputs = operands_from(
      2, [](u32 word) { return Operands{float_bits(kFirst), float_bits(kStep), word}; });
  for (const Format& format : kFormats) {
    const u32 count = 4 / element_bytes(format.type);
    EXPECT_TRUE(gives({.which = Case::kFromFloats, .type = format.type}, inputs, [&](Operands in) {
      u32 word = 0;
      for (u32 i = 0; i < count; ++i)
        word |= format.code(kFirst + (kStep * ((in.c * count) + i))) << (32 / count * i);
      return word;
    })) << format.name;
  }
  EXPECT_TRUE(gives({.which = Case::kFromFloats, .type = Element::kF32}, inputs,
                    [](Operands in) { return float_bits(kFirst + (kStep * in.c)); }));
}

}  // namespace
}  // namespace pagewarp::test
