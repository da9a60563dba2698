#include "primitives/programs.h"
#include "primitives/sparse.h"

namespace pagewarp::test {
namespace {

class Mixed : public PrimitiveTest {};

int byte_of(u32 word, int index) { return static_cast<signed char>(word >> (8 * index)); }

TEST_F(Mixed, MmaOfBytesIsExact) {
  const Words expected = rows_from(4, [](int i, int thread) {
    const int b_thread = (thread / 32 * 32) + (4 * fragment_column(thread, i));
    int sum = 1 << 30;
    for (int k = 0; k < 32; ++k) {
      const int place = k / 4 % 4;
      sum += byte_of(scrambled_at((i / 2) + (2 * (k / 16)), (thread / 4 * 4) + place), k % 4) *
             byte_of(scrambled_at(4 + (k / 16), b_thread + place), k % 4);
    }
    return sum;
  });
  EXPECT_TRUE(run(kMixedCases, {.which = Case::kMmaInt8}, scrambled_rows(8), expected, {}));
}

TEST_F(Mixed, SparseMmaWithEitherSelector) {
  const Words expected = rows_from(
      8, [](int i, int thread) { return float_bits(1 + sparse_product_at(thread, i % 4, 16)); });
  for (const Format& format : kWideFormats) {
    const Words in = rows_from(10, [&](int row, int thread) {
      if (row < 4) return a_register(format, thread, row, 0);
      if (row >= 8) return positions_word(format, thread, 0, row - 8);
      const int n = thread % 32 / 4;
      const int k = (8 * (row - 4)) + (2 * (thread % 4));
      return format.code(b_value(n, k)) | format.code(b_value(n, k + 1)) << 16;
    });
    EXPECT_TRUE(
        run(kMixedCases, {.which = Case::kMmaSparse, .type = format.type}, in, expected, {}))
        << format.name;
  }
}

}  // namespace
}  // namespace pagewarp::test
