#include <algorithm>
#include <array>
#include <bit>
#include <climits>

#include "primitives/programs.h"

namespace pagewarp::test {
namespace {

class Portable : public PrimitiveTest {
 protected:
  [[nodiscard]] testing::AssertionResult gives(Args args, const Words& in, const Words& expected,
                                               Grid grid = {1, 1, kUnwritten}) const {
    return run(kPortableCases, args, in, expected, grid);
  }
};

/// Thread t takes example t, and they repeat. Row i is the examples' column `first_column + i`.
template <std::size_t kColumns>
Words float_rows(const std::vector<std::array<double, kColumns>>& examples, int first_column,
                 int rows) {
  return rows_from(rows, [&](int row, int thread) {
    return float_bits(examples[thread % examples.size()][first_column + row]);
  });
}

TEST_F(Portable, IndicesAndSharedBase) {
  const Words expected = rows_from(
      4, [](int block, int thread) { return block == 3 ? 0 : 3000000 + (1000 * block) + thread; });
  EXPECT_TRUE(gives({.which = Case::kIndices}, {0}, expected, {.blocks = 3}));
}

TEST_F(Portable, Shuffles) {
  const Words expected = rows_from(3, [](int row, int thread) {
    const int lane = thread % 32;
    const std::array sources{((thread * 5) + 3) % 32, lane ^ 9, lane < 3 ? lane : lane - 3};
    return scrambled(thread - lane + sources[row]);
  });
  EXPECT_TRUE(gives({.which = Case::kShuffles}, scrambled_rows(1), expected));
}

TEST_F(Portable, ShuffleOfEightBytes) {
  const Words expected =
      rows_from(2, [](int row, int thread) { return scrambled_at(row, thread ^ 31); });
  EXPECT_TRUE(gives({.which = Case::kWideShuffle}, scrambled_rows(2), expected));
}

TEST_F(Portable, Vote) {
  const Words in = words_from(kThreads, [](int thread) { return thread == 31 || thread >= 96; });
  const Words expected =
      words_from(kThreads, [](int thread) { return thread < 32 || thread >= 96; });
  EXPECT_TRUE(gives({.which = Case::kVote}, in, expected));
}

TEST_F(Portable, FirstLane) {
  const Words in = words_from(kThreads, [](int thread) {
    return thread < 32 || thread == 63 || (thread > 100 && thread % 2 == 1);
  });
  const Words expected =
      words_from(kThreads, [](int thread) { return std::array{0, 31, -1, 5}[thread / 32]; });
  EXPECT_TRUE(gives({.which = Case::kFirstLane}, in, expected));
}

TEST_F(Portable, BallotAndSignedReductions) {
  const Words expected = rows_from(4, [](int row, int thread) {
    u32 negative = 0;
    u32 sum = 0;
    int min = INT_MAX;
    int max = INT_MIN;
    for (int lane = 0; lane < 32; ++lane) {
      const u32 word = scrambled((thread / 32 * 32) + lane);
      negative |= word >> 31 << lane;
      sum += word;
      min = std::min(min, static_cast<int>(word));
      max = std::max(max, static_cast<int>(word));
    }
    return std::array{negative, sum, static_cast<u32>(min), static_cast<u32>(max)}[row];
  });
  EXPECT_TRUE(gives({.which = Case::kLaneSummaries}, scrambled_rows(1), expected));
}

TEST_F(Portable, BitCounts) {
  const Words in = words_from(kThreads, [](int thread) {
    return static_cast<u32>(u64{scrambled(thread) | 0x80000000} >> (thread % 33));
  });
  const Words expected = rows_from(
      2, [&](int row, int thread) { return row == 0 ? std::popcount(in[thread]) : thread % 33; });
  EXPECT_TRUE(gives({.which = Case::kBitCounts}, in, expected));
}

TEST_F(Portable, SyncWarp) {
  const Words expected = words_from(kThreads, [](int thread) { return scrambled(thread ^ 31); });
  EXPECT_TRUE(gives({.which = Case::kSyncWarp}, scrambled_rows(1), expected));
}

TEST_F(Portable, SyncBlock) {
  const Words expected = words_from(kThreads, [](int thread) { return scrambled(127 - thread); });
  EXPECT_TRUE(gives({.which = Case::kSyncBlock}, scrambled_rows(1), expected));
}

TEST_F(Portable, SyncBlockLeavesOutWarpsThatHaveEnded) {
  const Words expected = words_from(64, [](int thread) { return scrambled(63 - thread); });
  EXPECT_TRUE(gives({.which = Case::kSyncAfterExit}, scrambled_rows(1), expected));
}

TEST_F(Portable, NamedBarriers) {
  EXPECT_TRUE(
      gives({.which = Case::kNamedBarriers}, scrambled_rows(kHandovers), handed_over_rows()));
}

TEST_F(Portable, AllAtBarrier) {
  const Words expected =
      rows_from(5, [](int row, int thread) { return thread / 64 != 37 * row / 64 ? 1U : 0U; });
  EXPECT_TRUE(gives({.which = Case::kAllAtBarrier}, scrambled_rows(1), expected));
}

TEST_F(Portable, LoadsAndStoresOfSeveralWidths) {
  const Words expected = words_from(4 * kThreads, [](int i) {
    return i % 4 == 1 ? (scrambled(i) & 0xFFFF) | 0xABCD0000 : scrambled(i);
  });
  EXPECT_TRUE(gives({.which = Case::kSharedVectors}, scrambled_rows(4), expected));
}

TEST_F(Portable, SharedAtomics) {
  const Words in = words_from(kThreads, [](int thread) { return (thread * 37 % kThreads) - 100; });
  Words expected = words_from(4 + kThreads, [](int i) { return i - 4; });
  expected[0] = static_cast<u32>((127 * 64) - (100 * kThreads));
  expected[1] = static_cast<u32>(-100);
  expected[2] = 27;
  expected[3] = kThreads;
  EXPECT_TRUE(gives({.which = Case::kSharedAtomics}, in, expected));
}

TEST_F(Portable, CopyAsyncOfWords) {
  const Words expected = words_from(
      kThreads, [](int thread) { return (thread ^ 1) % 3 == 0 ? 0 : scrambled(thread ^ 1); });
  EXPECT_TRUE(gives({.which = Case::kCopyAsyncWord}, scrambled_rows(1), expected));
}

TEST_F(Portable, GlobalOr) {
  const Words in = words_from(kThreads, [](int thread) { return 1U << (thread % 16); });
  EXPECT_TRUE(gives({.which = Case::kGlobalOr}, in, {0x10005555, 0x1000AAAA},
                    {.blocks = 2, .initial_word = 0x10000000}));
}

TEST_F(Portable, GlobalMaxIsUnsigned) {
  const Words in = words_from(kThreads, [](int thread) { return thread == 4 ? 0x80000000U : 7U; });
  EXPECT_TRUE(
      gives({.which = Case::kGlobalMax}, in, {0x80000000, 9}, {.blocks = 2, .initial_word = 9}));
}

TEST_F(Portable, CountArrivalWrapsAndFreshLoadsSeeOtherBlocks) {
  constexpr int kBlocks = 9;
  Words expected{0, 0, 0, 0, float_bits(36), float_bits(144), float_bits(108), float_bits(144)};
  for (int i = 0; i < 4 * kBlocks; ++i) expected.push_back(float_bits((i >> 2) * ((i % 4) + 1)));
  EXPECT_TRUE(gives({.which = Case::kLastBlockSums}, {0}, expected,
                    {.blocks = kBlocks, .initial_word = 0}));
}

TEST_F(Portable, EachLaunchWaitsForThePrevious) {
  const Words expected = words_from(kThreads, [](int thread) { return 20 * scrambled(thread); });
  EXPECT_TRUE(gives({.which = Case::kAddToPrevious}, scrambled_rows(1), expected,
                    {.launches = 20, .initial_word = 0}));
}

TEST_F(Portable, FmaRoundsOnceAndMaxPassesOverNan) {
  // a, b, c; x, y; a * b + c; max(x, y)
  const std::vector<std::array<double, 7>> examples{
      {3, -5, 2, 1, 2, -13, 2},
      {1 + 0x1p-20, 1 - 0x1p-20, -1, kNan, -3, -0x1p-40, -3},
      {0x1p-100, 0x1p-40, 0, -3, kNan, 0x1p-140, -3},
      {2, kInfinity, 1, -kInfinity, -kInfinity, kInfinity, -kInfinity},
      {1, 1, -1, -0.0, 0.0, 0, 0.0},
      {0, 0, 5, 0.0, -0.0, 5, 0.0},
  };
  EXPECT_TRUE(
      gives({.which = Case::kArithmetic}, float_rows(examples, 0, 5), float_rows(examples, 5, 2)));
}

struct Rounding {
  double value;
  u32 f16;
  u32 bf16;
};

TEST_F(Portable, PackRoundsToNearestEven) {
  const std::vector<Rounding> examples{
      {1, 0x3C00, 0x3F80},
      {-0.0, 0x8000, 0x8000},
      {1 + 0x1p-11, 0x3C00, 0x3F80},
      {1 + 0x3p-11, 0x3C02, 0x3F80},
      {1 + 0x1p-11 + 0x1p-23, 0x3C01, 0x3F80},
      {-1 - 0x1p-8, 0xBC04, 0xBF80},
      {1 + 0x3p-8, 0x3C0C, 0x3F82},
      {2 - 0x1p-12, 0x4000, 0x4000},
      {65519, 0x7BFF, 0x4780},
      {65520, 0x7C00, 0x4780},
      {0x1.FFFFFEp127, 0x7C00, 0x7F80},
      {0x1p-25, 0x0000, 0x3300},
      {0x3p-25, 0x0002, 0x33C0},
      {0x1p-14 - 0x1p-25, 0x0400, 0x3880},
      {0x1p-130, 0x0000, 0x0008},
      {-kInfinity, 0xFC00, 0xFF80},
      {kNan, 0x7FFF, 0x7FFF},
  };
  const auto example = [&](int half, int thread) {
    return examples[(thread + half) % examples.size()];
  };
  const Words in =
      rows_from(2, [&](int half, int thread) { return float_bits(example(half, thread).value); });
  const Words f16 =
      words_from(kThreads, [&](int t) { return example(0, t).f16 | example(1, t).f16 << 16; });
  const Words bf16 =
      words_from(kThreads, [&](int t) { return example(0, t).bf16 | example(1, t).bf16 << 16; });
  EXPECT_TRUE(gives({.which = Case::kPack, .type = Element::kF16}, in, f16));
  EXPECT_TRUE(gives({.which = Case::kPack, .type = Element::kBF16}, in, bf16));
}

TEST_F(Portable, CopyAsyncWithGroupsAndZeroFill) {
  const Words expected =
      words_from(8 * kThreads, [](int i) { return i / 4 % kThreads % 3 == 0 ? 0 : scrambled(i); });
  EXPECT_TRUE(gives({.which = Case::kCopyAsync}, scrambled_rows(8), expected));
}

TEST_F(Portable, CopyAsyncOfEightBytesLeavesTheOtherEight) {
  const Words expected = words_from(4 * kThreads, [](int i) {
    const int thread = i / 4;
    if (i / 2 % 2 == thread % 2) return scrambled(i);
    return thread % 3 == 0 ? 0 : scrambled(i ^ 2);
  });
  EXPECT_TRUE(gives({.which = Case::kCopyAsyncHalf}, scrambled_rows(4), expected));
}

TEST_F(Portable, LoadMatrices) {
  const Words expected = rows_from(8, [](int row, int thread) {
    const auto element = [&](int r, int c) {
      const int chunk = ((thread / 32 * 32) + (8 * (row % 4)) + r) * 5 % kThreads;
      return (scrambled((4 * chunk) + (c / 2)) >> (16 * (c % 2))) & 0xFFFF;
    };
    const int quad = thread % 32 / 4;
    const int pair = 2 * (thread % 4);
    return row < 4 ? element(quad, pair) | element(quad, pair + 1) << 16
                   : element(pair, quad) | element(pair + 1, quad) << 16;
  });
  EXPECT_TRUE(gives({.which = Case::kLoadMatrices}, scrambled_rows(4), expected));
}

TEST_F(Portable, Mma) {
  const auto initial = [](int i, int thread) { return 1000 + (4 * thread) + i; };
  const Words expected = rows_from(4, [&](int i, int thread) {
    return float_bits(initial(i, thread) + product_at(thread, i, 0, 16));
  });
  for (const Format& format : kWideFormats) {
    const Words in = rows_from(10, [&](int row, int thread) {
      if (row < 4) return a_register(format, thread, row, 0);
      if (row >= 6) return float_bits(initial(row - 6, thread));
      const int n = thread % 32 / 4;
      const int k = (8 * (row - 4)) + (2 * (thread % 4));
      return format.code(b_value(n, k)) | format.code(b_value(n, k + 1)) << 16;
    });
    EXPECT_TRUE(gives({.which = Case::kMma, .type = format.type}, in, expected)) << format.name;
  }
}

// Poison is found only if NaN comes through a product.
TEST_F(Portable, MmaKeepsF16SubnormalsInfinitiesAndNans) {
  const Words codes{0x0001, 0x83FF, 0x0400, 0x7BFF, 0x7C00, 0xFC00, 0x7C01, 0xFFFF, 0x3555};
  const auto code_of = [&](int thread, int half) {
    return codes[fragment_row(thread, half) % codes.size()];
  };
  // Only column 0 of A and row 0 of B are not zero.
  const Words in = rows_from(10, [&](int row, int thread) -> u32 {
    if (thread % 4 != 0) return 0;
    if (row < 2) return code_of(thread, row);
    return row == 4 ? kF16.code(1) : 0;
  });
  Words out = output_of(kPortableCases, {.which = Case::kMma, .type = Element::kF16}, in,
                        std::size_t{4} * kThreads, {});
  for (u32& word : out) word = std::isnan(std::bit_cast<float>(word)) ? float_bits(kNan) : word;
  EXPECT_TRUE(same_words(out, rows_from(4, [&](int i, int thread) {
                           const double value = kF16.value(code_of(thread, i / 2));
                           return float_bits(std::isnan(value) ? kNan : value);
                         })));
}

}  // namespace
}  // namespace pagewarp::test
