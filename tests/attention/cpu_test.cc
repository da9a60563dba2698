// The Python tests reach only the widest build of the CPU routine. These run each of them.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "attention/cpu_task.h"

namespace pagewarp::attn::cpu {
namespace {

struct Build {
  const char* name;
  u32 (*attend)(const Problem&, const Task&);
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

int fraction_bits(Element element) { return element == Element::kF16 ? 10 : 7; }

u16 infinity_of(Element element) { return element == Element::kF16 ? 0x7c00 : 0x7f80; }

/// The value of a 16-bit float, from the definition of its format.
double decode(Element element, u16 bits) {
  const int size = bits & 0x7fff;
  if (size > infinity_of(element)) return std::numeric_limits<double>::quiet_NaN();
  const int width = fraction_bits(element);
  const int bias = (1 << (14 - width)) - 1;
  const int exponent = size >> width;
  const int significand = (size & ((1 << width) - 1)) | (exponent > 0 ? 1 << width : 0);
  const double value = size == infinity_of(element)
                           ? std::numeric_limits<double>::infinity()
                           : std::ldexp(significand, greater(exponent, 1) - bias - width);
  return bits == size ? value : -value;
}

/// One causal request with one KV head.
struct Case {
  Case(Element type, int query_len, int kv_len, int heads, int dim)
      : element(type),
        queries(query_len),
        keys(kv_len),
        group(heads),
        head_dim(dim),
        q(queries * group * dim),
        k(keys * dim),
        v(k.size()),
        out(q.size(), 0x7fff),
        lse(queries * group) {}

  void run(const Build& build) {
    const auto bytes = [](auto& values) { return reinterpret_cast<u8*>(values.data()); };
    const i64 row_bytes = 2 * head_dim;
    const Problem problem{.q = {bytes(q), group * row_bytes, row_bytes},
                          .out = {bytes(out), group * row_bytes, row_bytes},
                          .lse = {bytes(lse), group * 4, 4},
                          .k = {bytes(k), 0, row_bytes, 0},
                          .v = {bytes(v), 0, row_bytes, 0},
                          .query_tokens = queries,
                          .cache_pages = 1,
                          .page_slots = keys,
                          .kv_heads = 1,
                          .group = Divisor::of(group),
                          .scale = kScale,
                          .visibility = {.causal = true}};
    const Request request{.kv_len = keys, .query_len = queries};
    for (int row = 0; row < queries * group; row += kTaskRows) {
      const int rows = lesser(kTaskRows, (queries * group) - row);
      ASSERT_EQ(build.attend(problem, {element, head_dim, request, 0, row, rows}), 0U);
    }
  }

  void expect_row_matches(int row) const {
    std::vector<double> sum(head_dim);
    double total = 0;
    for (int key = 0; key <= (row / group) + keys - queries; ++key) {
      double score = 0;
      for (int d = 0; d < head_dim; ++d) score += at(q, row, d) * at(k, key, d);
      total += std::exp(score * kScale);
      for (int d = 0; d < head_dim; ++d) sum[d] += std::exp(score * kScale) * at(v, key, d);
    }
    ASSERT_TRUE(total > 0 ? std::abs(lse[row] - std::log(total)) < 1e-5 : lse[row] == -INFINITY);
    for (int d = 0; d < head_dim; ++d) {
      const double exact = total > 0 ? sum[d] / total : 0;
      const double half_place = std::ldexp(std::abs(exact), -fraction_bits(element) - 1);
      ASSERT_NEAR(at(out, row, d), exact, half_place + 2e-6) << "row " << row;
    }
  }

  [[nodiscard]] double at(const std::vector<u16>& rows, int row, int column) const {
    return decode(element, rows[(row * head_dim) + column]);
  }

  static constexpr float kScale = 0.25F;
  Element element;
  int queries, keys, group, head_dim;
  std::vector<u16> q, k, v, out;
  std::vector<float> lse;
};

class CpuBuild : public testing::TestWithParam<std::tuple<Build, Element>> {
 protected:
  const Build build = std::get<0>(GetParam());
  const Element element = std::get<1>(GetParam());
};

TEST_P(CpuBuild, MatchesFloat64AtEveryPanelWidth) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs should repeat.
  const int two = 0x4000;  // In both formats.
  std::uniform_int_distribution<int> size(two - (4 << fraction_bits(element)), two);
  for (Case test :
       {Case(element, 1, 200, 1, 256), Case(element, 7, 65, 1, 40), Case(element, 5, 130, 3, 72),
        Case(element, 9, 64, 3, 32), Case(element, 75, 70, 3, 32)}) {
    for (auto* values : {&test.q, &test.k, &test.v}) {
      for (u16& value : *values) value = static_cast<u16>(size(random) | (random() & 0x8000));
    }
    test.run(build);
    for (int row = 0; row < test.queries * test.group; ++row) test.expect_row_matches(row);
  }
}

TEST_P(CpuBuild, OneKeyReturnsEveryValueUnchanged) {
  for (int first = 0; first < 0x10000; first += 256) {
    Case test(element, 1, 1, 1, 256);
    for (int d = 0; d < 256; ++d) test.v[d] = static_cast<u16>(first + d);
    test.run(build);
    for (int d = 0; d < 256; ++d) {
      const double got = test.at(test.out, 0, d);
      const double given = test.at(test.v, 0, d);
      ASSERT_TRUE(got == given || (std::isnan(got) && std::isnan(given))) << first + d;
    }
  }
}

TEST_P(CpuBuild, TheMeanOfNeighboursRoundsToTheEvenOne) {
  for (int first = 0; first < 0x7b00; first += 256) {
    Case test(element, 1, 2, 1, 256);
    for (int d = 0; d < 256; ++d) {
      test.v[d] = static_cast<u16>(first + d);
      test.v[256 + d] = static_cast<u16>(first + d + 1);
    }
    test.run(build);
    for (int d = 0; d < 256; ++d) ASSERT_EQ(test.out[d], (first + d + 1) & ~1);
  }
}

INSTANTIATE_TEST_SUITE_P(Each, CpuBuild,
                         testing::Combine(testing::ValuesIn(runnable_builds()),
                                          testing::Values(Element::kF16, Element::kBF16)),
                         [](const auto& each) {
                           const bool half = std::get<1>(each.param) == Element::kF16;
                           return std::string(std::get<0>(each.param).name) +
                                  (half ? "_f16" : "_bf16");
                         });

}  // namespace
}  // namespace pagewarp::attn::cpu
