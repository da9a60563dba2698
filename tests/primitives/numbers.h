// Runs the cases of kernels/numbers.cuh, and checks each result by itself.
#pragma once

#include <bit>
#include <functional>
#include <vector>

#include "primitives/programs.h"

namespace pagewarp::test {

struct Operands {
  u32 a = 0;
  u32 b = 0;
  u32 c = 0;
};

inline double float_value(u32 bits) { return std::bit_cast<float>(bits); }

/// Zeros of different signs differ, and all NaNs are the same.
inline bool is_float(u32 bits, double value) {
  return std::isnan(value) ? std::isnan(float_value(bits)) : bits == float_bits(value);
}

template <class Make>
std::vector<Operands> operands_from(std::size_t count, Make make) {
  std::vector<Operands> operands;
  operands.reserve(count);
  for (u32 i = 0; i < count; ++i) operands.push_back(make(i));
  return operands;
}

class NumberTest : public PrimitiveTest {
 protected:
  using Rule = std::function<bool(Operands operands, u32 result)>;

  [[nodiscard]] testing::AssertionResult obeys(const Args& args,
                                               const std::vector<Operands>& inputs,
                                               const Rule& rule) const {
    Words in;
    for (const auto [a, b, c] : inputs) in.insert(in.end(), {a, b, c});
    const Words results = output_of(kNumberCases, args, in, inputs.size(), {});
    Differences differences;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (rule(inputs[i], results[i]) || !differences.add()) continue;
      differences.shown << "\n  0x" << std::hex << inputs[i].a << ", 0x" << inputs[i].b << ", 0x"
                        << inputs[i].c << " gave 0x" << results[i];
    }
    return differences.out_of(inputs.size());
  }

  [[nodiscard]] testing::AssertionResult gives(const Args& args,
                                               const std::vector<Operands>& inputs,
                                               const std::function<u32(Operands)>& expected) const {
    return obeys(args, inputs, [&](Operands in, u32 result) { return result == expected(in); });
  }
};

}  // namespace pagewarp::test
