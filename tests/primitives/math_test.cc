// Approximate instructions. Their bits are the same on every GPU only at a few special arguments:
// on an H200 even log2(1/8) is not -3.
#include <map>
#include <numbers>
#include <string>
#include <utility>

#include "pagewarp/error.h"
#include "primitives/numbers.h"

namespace pagewarp::test {
namespace {

constexpr double kPi = std::numbers::pi;

class Math : public NumberTest {
 protected:
  /// The error is at most the greater of the two.
  struct Bound {
    double absolute = 0;
    double relative = 0;
  };

  void expect_exact(Case which, const std::vector<std::pair<double, double>>& examples) const {
    const auto inputs = operands_from(examples.size(), [&](u32 i) {
      return Operands{float_bits(examples[i].first), float_bits(examples[i].second)};
    });
    EXPECT_TRUE(gives({.which = which}, inputs, [](Operands in) { return in.b; }));
  }

  /// Over evenly spaced arguments. The bound counts from the nearest float to the true value.
  void expect_near(Case which, double (*function)(double), double first, double last,
                   Bound bound) const {
    constexpr int kSteps = 4096;
    const auto inputs = operands_from(kSteps + 1, [&](u32 i) {
      return Operands{float_bits(first + ((last - first) * i / kSteps))};
    });
    EXPECT_TRUE(obeys({.which = which}, inputs, [&](Operands in, u32 result) {
      const double nearest = static_cast<float>(function(float_value(in.a)));
      return std::abs(float_value(result) - nearest) <=
             std::max(bound.absolute, bound.relative * std::abs(nearest));
    }));
  }
};

TEST_F(Math, Exp2) {
  expect_exact(Case::kExp2,
               {{0, 1}, {-kInfinity, 0}, {kInfinity, kInfinity}, {-130, 0}, {130, kInfinity}});
  expect_near(Case::kExp2, std::exp2, -125, 125, {.relative = 0x1p-22});
}

TEST_F(Math, Log2) {
  expect_exact(Case::kLog2,
               {{1, 0}, {0, -kInfinity}, {kInfinity, kInfinity}, {0x1p-130, -kInfinity}});
  const Bound bound{.absolute = 0x1p-22, .relative = 0x1p-22};
  expect_near(Case::kLog2, std::log2, 0.125, 4, bound);
  expect_near(Case::kLog2, std::log2, 4, 1e6, bound);
}

TEST_F(Math, Reciprocal) {
  expect_exact(Case::kReciprocal,
               {{1, 1}, {0, kInfinity}, {kInfinity, 0}, {0x1p-127, kInfinity}, {0x1p127, 0}});
  expect_near(Case::kReciprocal, [](double x) { return 1 / x; }, -1000, -0.1,
              {.relative = 0x1p-23});
}

TEST_F(Math, Tanh) {
  expect_exact(Case::kTanh, {{0, 0}, {kInfinity, 1}, {-kInfinity, -1}});
  expect_near(Case::kTanh, std::tanh, -12, 12, {.relative = 0x1p-11});
  expect_near(Case::kTanh, std::tanh, -0.01, 0.01, {.relative = 0x1p-11});
}

TEST_F(Math, SinAndCos) {
  expect_exact(Case::kSin, {{0, 0}});
  expect_exact(Case::kCos, {{0, 1}});
  const Bound bound{.absolute = std::exp2(-20.5)};
  expect_near(Case::kSin, std::sin, -kPi, kPi, bound);
  expect_near(Case::kCos, std::cos, -kPi, kPi, bound);
}

TEST_F(Math, TheCompilersOwnFunctions) {
  constexpr double x = 1.25;
  constexpr double y = -2.5;
  const std::map<Builtin, double> expected{
      {Builtin::kExp, std::exp(x)},
      {Builtin::kExp2, std::exp2(x)},
      {Builtin::kLog, std::log(x)},
      {Builtin::kLog2, std::log2(x)},
      {Builtin::kLog1p, std::log1p(x)},
      {Builtin::kTanh, std::tanh(x)},
      {Builtin::kSqrt, std::sqrt(x)},
      {Builtin::kRsqrt, 1 / std::sqrt(x)},
      {Builtin::kFabs, -y},
      {Builtin::kFmin, y},
      {Builtin::kFmax, x},
      {Builtin::kFma, (x * y) + x},
      {Builtin::kPow, std::pow(x, y)},
      {Builtin::kSin, std::sin(x)},
      {Builtin::kCos, std::cos(x)},
      {Builtin::kErf, std::erf(x)},
      {Builtin::kFloor, -3},
      {Builtin::kIntegerMin, -2},
      {Builtin::kIntegerMax, 1},
      {Builtin::kIntegerAbs, 2},
      {Builtin::kOverloads, std::exp(x) * -y * x},
      {Builtin::kFastExp, std::exp(x)},
  };
  const auto inputs = operands_from(static_cast<u32>(Builtin::kCount), [&](u32 which) {
    return Operands{float_bits(x), float_bits(y), which};
  });
  EXPECT_TRUE(obeys({.which = Case::kBuiltin}, inputs, [&](Operands in, u32 result) {
    return std::abs((float_value(result) / expected.at(static_cast<Builtin>(in.c))) - 1) < 1e-5;
  }));
}

TEST_F(Math, AFunctionThatIsNotBuiltInIsReportedWithItsLine) {
  const Entry entry{"misspelt", "#line 1 \"variant\"\nfloat f(float x) {\n  return expff(x);\n}\n",
                    kThreads};
  const KernelSource source = entry.source(device().limits().arch);
  try {
    static_cast<void>(device().load({&source, 1}));
    FAIL() << "it compiled";
  } catch (const Error& error) {
    const std::string message = error.what();
    EXPECT_TRUE(message.find("variant(2): error") != std::string::npos ||
                message.find("variant:2:10: error") != std::string::npos)
        << message;
  }
}

}  // namespace
}  // namespace pagewarp::test
