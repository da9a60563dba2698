// The Python tests reach only the widest build of the CPU routine. These run each of them.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstring>
#include <string>
#include <vector>

#include "attention/cpu_case.h"

namespace pagewarp::attn::cpu {
namespace {

using enum Element;

struct Build {
  const char* name;
  Attend attend;
};

std::vector<Build> runnable_builds() {
  std::vector<Build> builds = {{"portable", attend_portable}};
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return builds;
  builds.push_back({"avx2", attend_avx2});
  if (__builtin_cpu_supports("avx512f")) builds.push_back({"avx512", attend_avx512});
#endif
  return builds;
}

// A float32 output hides no error of the arithmetic.
constexpr RowFormats kFormats{kBF16, kBF16, kF32, 40, 48};
constexpr std::array kSlopes = {0.5F, 0.01F, -0.02F};
constexpr std::array kSinks = {2.0F, -INFINITY, 200.0F};

void add_score_options(Problem& problem) {
  problem.features |= kSoftCap | kAlibi | kRope;
  problem.soft_cap = 4;
  problem.alibi_slopes = kSlopes.data();
  problem.sinks = kSinks.data();
  for (int i = 0; i < kMaxHeadDim / 2; ++i) problem.rope.turns[i] = 683565276U / (1 + (i * i * i));
}

RowScales for_each_key(const std::vector<float>& scales) {
  return {{reinterpret_cast<const u8*>(scales.data()), sizeof(float), 0, 0}, 0.75F};
}

class CpuBuild : public testing::TestWithParam<Build> {
 protected:
  void expect_matches_float64(Case& test) const {
    ASSERT_EQ(test.run(attend), 0U);
    for (int row = 0; row < test.queries * test.group; ++row) {
      const ExactRow exact = test.exact_row(row / test.group, row % test.group);
      const double lse = test.lse.row(row)[0];
      ASSERT_TRUE(lse == exact.lse || std::abs((lse - exact.lse) / (10 + std::abs(lse))) < 1e-6)
          << "row " << row << " has lse " << lse << ", not " << exact.lse;
      const std::vector<double> out = test.out.row(row);
      for (std::size_t d = 0; d < out.size(); ++d) {
        ASSERT_NEAR(out[d], exact.out[d], 2e-5) << "row " << row;
      }
    }
  }

  const Attend attend = GetParam().attend;
};

TEST_P(CpuBuild, MatchesFloat64AtEveryPanelWidth) {
  for (const auto [queries, keys, group, dim] : std::vector<std::array<int, 4>>{
           {1, 200, 1, 256}, {7, 65, 1, 40}, {5, 130, 3, 72}, {9, 64, 3, 32}, {75, 70, 3, 32}}) {
    for (const Element type : {kF16, kBF16, kE4M3, kE5M2}) {
      Case test({type, type, kF32, dim, 288 - dim}, queries, keys, group);
      expect_matches_float64(test);
    }
  }
}

TEST_P(CpuBuild, MatchesFloat64WithEveryOptionAtOnce) {
  Case test({kF16, kE4M3, kF32, 72, 40}, 70, 150, 3);
  add_score_options(test.problem);
  std::vector<float> scales(test.keys);
  std::vector<int> positions(test.queries);
  std::vector<u8> blocks(10 * 8);
  for (int j = 0; j < test.keys; ++j) scales[j] = 0.5F + (static_cast<float>(j % 7) / 5);
  for (int i = 0; i < test.queries; ++i) positions[i] = (i * 67 % 190) - 20;
  for (int i = 0; i < std::ssize(blocks); ++i) blocks[i] = i % 3 != 0 ? 1 : 0;
  test.problem.features |= kKeyScales | kValueScales | kBlockMask;
  test.problem.masks.blocks = {blocks.data(), 0, 8, 10, 8, Divisor::of(7), Divisor::of(20)};
  test.problem.positions.queries = positions.data();
  test.problem.k_scale = test.problem.v_scale = for_each_key(scales);
  test.problem.q_scale.value = 1.5F;
  test.problem.out_scale.value = 3;
  test.problem.visibility.window_left = 90;
  for (const bool causal : {true, false}) {
    test.problem.visibility.causal = causal;
    expect_matches_float64(test);
  }
}

TEST_P(CpuBuild, SoftCapsOfAnySizeAreAccurate) {
  for (const float cap : {1e-30F, 0.5F, 8.0F, 50.0F, 1e6F, 3e38F}) {
    Case test(kFormats, 4, 100, 2);
    test.problem.features = kSoftCap;
    test.problem.soft_cap = cap;
    expect_matches_float64(test);
  }
}

TEST_P(CpuBuild, AlibiFarFromTheKeysIsAccurate) {
  const std::array positions = {10'000'000, -10'000'000};
  Case test(kFormats, 2, 100, 3);
  test.problem.features = kAlibi;
  test.problem.alibi_slopes = kSlopes.data();
  test.problem.positions.queries = positions.data();
  test.problem.visibility.causal = false;
  expect_matches_float64(test);
}

TEST_P(CpuBuild, HugeScoresPickOneValue) {
  for (const u32 features : {0U, u32{kAlibi}}) {
    Case test(kFormats, 20, 150, 3);
    test.problem.features = features;
    test.problem.alibi_slopes = kSlopes.data();
    test.problem.scale = 1e12F;
    expect_matches_float64(test);
  }
}

TEST_P(CpuBuild, KeysThatNoQuerySeesAreNeverRead) {
  const std::array positions = {290, 75, 77};
  Case test(kFormats, 3, 300, 2);
  std::vector<float> scales(test.keys, 1);
  test.problem.k_scale = test.problem.v_scale = for_each_key(scales);
  test.problem.positions.queries = positions.data();
  test.problem.visibility.window_left = 5;
  for (int j = 0; j < test.keys; ++j) {
    if (test.sees(0, j) || test.sees(1, j) || test.sees(2, j)) continue;
    test.k.fill_row(j, NAN);
    test.v.fill_row(j, NAN);
    scales[j] = NAN;
    if (j % 2 == 0) test.pages[j] = -12345;
  }
  expect_matches_float64(test);
  test.pages[70] = test.keys;
  EXPECT_EQ(test.run(attend), kBadPageId);
}

TEST_P(CpuBuild, BitsDoNotDependOnHowAPromptIsChunked) {
  for (const u32 features :
       std::vector<u32>{0, kSoftCap, kAlibi, kRope, kSoftCap | kAlibi | kRope}) {
    Case test(kFormats, 150, 170, 3);
    add_score_options(test.problem);
    test.problem.features = features;
    test.problem.scale = 0.17F;  // A power of two would hide how products are rounded.
    if (test.has(kRope)) test.problem.visibility.window_left = 77;
    test.run(attend);
    const std::vector<u8> out = test.out.bytes();
    const std::vector<u8> lse = test.lse.bytes();
    for (const int size : {1, 2, 5, 7, 13, 67}) {
      std::memset(test.out.data(), 0xFF, out.size());
      for (int first = 0; first < test.queries; first += size) {
        test.run(attend, test.chunk(first, lesser(first + size, test.queries)));
      }
      EXPECT_TRUE(test.out.bytes() == out && test.lse.bytes() == lse)
          << "chunks of " << size << ", features " << features;
    }
  }
}

TEST_P(CpuBuild, EveryOutputTypeIsTheFloat32ResultRoundedOnce) {
  const auto output_as = [&](Element type) {
    Case test({kBF16, kBF16, type, 32, 72}, 9, 9, 2);
    test.problem.out_scale.value = 1.0F / 300;  // Some rows saturate e4m3.
    test.run(attend);
    return test.out.bytes();
  };
  std::vector<float> exact(9 * 2 * 72);
  widen_row(kF32, output_as(kF32).data(), static_cast<int>(exact.size()), exact.data());
  for (const Element type : {kF16, kBF16, kE4M3, kE5M2}) {
    std::vector<u8> rounded(exact.size() * element_bytes(type));
    narrow_row(type, exact.data(), static_cast<int>(exact.size()), rounded.data());
    EXPECT_EQ(output_as(type), rounded);
  }
}

TEST_P(CpuBuild, OneKeyReturnsEveryValueUnchanged) {
  for (const Element type : {kF16, kBF16, kE4M3, kE5M2}) {
    Case test({type, type, kF32, 32, 256}, 1, 1, 1);
    const int bytes = element_bytes(type);
    for (int code = 0; code < 1 << (8 * bytes);) {
      for (int d = 0; d < 256; ++d, ++code) std::memcpy(test.v.data() + (d * bytes), &code, bytes);
      test.run(attend);
      ASSERT_TRUE(std::ranges::equal(
          test.out.row(0), test.v.row(0),
          [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }))
          << "the 256 codes below " << code;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, CpuBuild, testing::ValuesIn(runnable_builds()),
                         [](const auto& each) { return std::string(each.param.name); });

}  // namespace
}  // namespace pagewarp::attn::cpu
