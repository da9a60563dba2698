// The choice of a product's kernel is a pure function, so an H100's can be checked without one.
#include "gemm/choose.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <ostream>
#include <random>
#include <vector>

namespace pagewarp::gemm {
namespace {

constexpr Form form_of(Weights weights, Operand type, int group = 0) {
  return {.weights = weights, .type = type, .out_type = Element::kBF16, .group = group};
}

constexpr Form kFp8 = form_of(Weights::kPlain, Operand::kE4M3);
constexpr Form kInt4 = form_of(Weights::kInt4, Operand::kBF16, 128);
constexpr std::array kForms{kFp8,
                            form_of(Weights::kBlockScaled, Operand::kE4M3),
                            kInt4,
                            form_of(Weights::kInt8, Operand::kF16, 128),
                            form_of(Weights::kSparseFp8, Operand::kE4M3),
                            form_of(Weights::kSparseInt4, Operand::kBF16, 128)};

/// Of public models' matrices, whole and under tensor parallelism.
constexpr std::array kWidths{2048, 2560, 3072,  3584,  4096,  4608,  5120,  5376,  6144,
                             7168, 8192, 10240, 11008, 13696, 14336, 16384, 18944, 28672};

DeviceLimits h100() {
  DeviceLimits limits = limits_of_arch(kHopperArch);
  limits.sms = 132;
  return limits;
}

struct Product {
  Form form;
  int tokens;
  int channels;
  int depth;

  [[nodiscard]] Choice choice(std::size_t workspace_bytes = kMostWorkspaceBytes) const {
    return choose(form, tokens, channels, depth, 1, h100(), workspace_bytes);
  }

  /// The multiplications, padding included, of the SM that is dealt the most.
  [[nodiscard]] double busiest_work() const {
    const Choice chosen = choice();
    const Shape& shape = chosen.config.shape;
    const Division division =
        divide(chosen, {.tokens = tokens, .channels = channels, .depth = depth}, h100());
    const int whole = division.whole_tiles * shape.cluster;
    const int blocks = whole + (division.split_tiles() * division.splits.value * shape.cluster);
    const int whole_rounds = ceil_div(whole, h100().sms);
    const int steps = (whole_rounds * division.steps) +
                      ((ceil_div(blocks, h100().sms) - whole_rounds) * division.split_steps);
    return static_cast<double>(steps) * shape.rows() * shape.columns * chosen.config.step_depth();
  }

  friend std::ostream& operator<<(std::ostream& out, const Product& product) {
    return out << "format " << static_cast<int>(product.form.weights) << ", " << product.tokens
               << " x " << product.channels << " x " << product.depth;
  }
};

/// Seeded draws whose logarithms are spread evenly.
class Draws {
 public:
  int up_to(int bits) { return 1 + static_cast<int>(engine_() % (2U << (engine_() % bits))); }

  Product product(const Form& form) { return {form, up_to(13), 8 * up_to(14), 16 * up_to(12)}; }

 private:
  std::mt19937 engine_{1};  // NOLINT(bugprone-random-generator-seed,cert-msc32-c,cert-msc51-cpp)
};

/// Raises `size` by `step` up to `last`. No step may multiply the busiest SM's work by over `most`.
void expect_smooth(Product product, int Product::* size, int step, int last, double most) {
  double before = product.busiest_work();
  while ((product.*size += step) <= last) {
    const double after = product.busiest_work();
    ASSERT_LE(after / before, most) << product;
    before = after;
  }
}

// These start past the third tile of tokens, whose padding alone is a step of 1.5. A third wave is
// one too. With less depth, partial sums would cost more than the idle SMs do.

TEST(GemmChoice, OneMoreTokenNeverDoublesTheWorkOfADeepProduct) {
  for (const Form& form : kForms) {
    for (const int channels : kWidths) {
      for (const int depth : {28672, 53248}) {
        expect_smooth({form, 257, channels, depth}, &Product::tokens, 1, 4200, 1.65);
      }
    }
  }
}

TEST(GemmChoice, NorThatOfAShallowOneWithTilesOfSeveralWidths) {
  for (const Form& form : {kFp8, kInt4}) {
    for (const int channels : kWidths) {
      for (const int depth : {4096, 8192, 14336}) {
        expect_smooth({form, 513, channels, depth}, &Product::tokens, 1, 4200, 1.65);
      }
    }
  }
}

TEST(GemmChoice, NorDoAFewMoreChannels) {
  Draws draws;
  for (const Form& form : kForms) {
    for (int i = 0; i < 20; ++i) {
      const Product first{form, 256 + draws.up_to(11), 2048, 28672};
      expect_smooth(first, &Product::channels, 64, 32768, 1.65);
    }
  }
}

TEST(GemmChoice, OnlyTheTilesPastTheLastFullWaveAreSplit) {
  for (const int waves : {1, 2}) {
    const Choice choice = Product{kInt4, 16, 128 * ((waves * h100().sms) + 1), 2048}.choice();
    EXPECT_GT(choice.splits.count, 1);
    EXPECT_EQ(choice.splits.whole_tiles * choice.config.shape.tile_channels(),
              128 * waves * h100().sms);
  }
}

TEST(GemmChoice, PackedExpertsKeepTheirTileUntilManyOutgrowIt) {
  constexpr int kExperts = 128;
  Form form = kInt4;
  form.grouped = true;
  const auto tile_tokens = [&](int mean) {
    return choose(form, mean * kExperts, 1536, 2048, kExperts, h100(), 0)
        .config.shape.tile_tokens();
  };
  for (int mean = 32; mean <= 56; ++mean) EXPECT_EQ(tile_tokens(mean), 64) << mean;
  for (int mean = 64; mean <= 80; ++mean) EXPECT_EQ(tile_tokens(mean), 96) << mean;
  for (int mean = 96; mean <= 112; ++mean) EXPECT_EQ(tile_tokens(mean), 128) << mean;
}

TEST(GemmChoice, AtMostThirteenListedKernelsServeEveryNumberOfTokens) {
  Draws draws;
  for (const Form& form : kForms) {
    for (int i = 0; i < 12; ++i) {
      Product product = draws.product(form);
      if (i % 2 == 0)
        product = {form, 0, kWidths[draws.up_to(20) % kWidths.size()], 1024 * (i + 4)};
      const auto listed = every_choice(form, product.channels, product.depth, 1, h100());
      ASSERT_LE(listed.size(), 13) << product;
      for (int turn = 1; turn <= 6000; ++turn) {
        product.tokens = turn <= 5000 ? turn : draws.up_to(24);
        const Choice choice = product.choice();
        const auto known = std::ranges::find(listed, choice.config, &Choice::config);
        ASSERT_NE(known, listed.end()) << product;
        ASSERT_TRUE(!choice.splits.need_workspace() || known->splits.need_workspace()) << product;
      }
    }
  }
}

TEST(GemmChoice, SplitsFitTheWorkspaceAndLeaveTheKernelAlone) {
  Draws draws;
  for (const Form& form : kForms) {
    for (int i = 0; i < 5000; ++i) {
      const Product product = draws.product(form);
      const auto bytes_of = [&](const Choice& choice) {
        return partial_bytes(choice.config.shape, choice.splits, product.tokens, product.channels);
      };
      const Choice wanted = product.choice();
      ASSERT_LE(bytes_of(wanted), kMostWorkspaceBytes) << product;
      ASSERT_EQ(product.choice(bytes_of(wanted)).splits, wanted.splits) << product;

      const std::size_t room = bytes_of(wanted) * (draws.up_to(4) - 1) / 16;
      const Choice cut = product.choice(room);
      const int steps = ceil_div(product.depth, cut.config.step_depth());
      ASSERT_EQ(cut.config, wanted.config) << product;
      ASSERT_LE(bytes_of(cut), room) << product;
      ASSERT_LT((cut.splits.count - 1) * ceil_div(steps, cut.splits.count), steps) << product;
    }
  }
}

}  // namespace
}  // namespace pagewarp::gemm
