#include <gtest/gtest.h>

#include <limits>
#include <vector>

#include "device/types.h"

namespace pagewarp {
namespace {

constexpr int kLargest = std::numeric_limits<int>::max();

// The multiplier errs upwards, and by more as the dividend grows. So the first quotient to go wrong
// would be just below the last multiple.
TEST(Divisor, AgreesWithDivisionAroundTheFirstAndLastMultiples) {
  std::vector<int> values = {kLargest};
  for (int value = 1; value <= 70000; ++value) values.push_back(value);
  for (int bits = 17; bits <= 30; ++bits) {
    for (int offset = -100; offset <= 100; ++offset) values.push_back((1 << bits) + offset);
  }
  for (const int value : values) {
    const Divisor divisor = Divisor::of(value);
    const int last = kLargest / value * value;
    for (const int n : {0, value - 1, value, last - 1, last, kLargest}) {
      ASSERT_EQ(divisor.quotient(n), n / value) << n << " / " << value;
    }
  }
}

}  // namespace
}  // namespace pagewarp
