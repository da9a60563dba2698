// The mistakes that only a C++ caller can make. tests/python/test_errors.py has all the others.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <utility>

#include "pagewarp/attention.h"
#include "support/thrown.h"

namespace pagewarp {
namespace {

using test::thrown;

constexpr AttentionSpec kSpec{
    .query_heads = 1, .kv_heads = 1, .head_dim = 32, .page_size = 4, .max_query_tokens = 1};

TensorView ints(const int* data, std::initializer_list<std::int64_t> shape) {
  return TensorView::contiguous(data, DType::kInt32, Device::cpu(), shape);
}

TEST(Refusals, ShapeThatNoViewCanHave) {
  EXPECT_EQ(thrown<ValueError>([] { ints(nullptr, {1, 1, 1, 1, 1, 1, 1}); }),
            "TensorView::contiguous: the rank of shape is 7; it must be from 0 to 6");
  EXPECT_THROW(ints(nullptr, {2, -1}), ValueError);
  EXPECT_THROW(ints(nullptr, {1LL << 32, 1LL << 32}), ValueError);
}

TEST(Refusals, NegativeFieldsOfASpec) {
  AttentionSpec spec = kSpec;
  spec.page_size = -1;
  EXPECT_EQ(thrown<ValueError>([&] { AttentionPlan(spec, {}); }),
            "attention.plan: page_size is -1; it must be from 1 to 16777216");
  spec.device = Device::cuda(-1);
  EXPECT_EQ(thrown<ValueError>([&] { AttentionPlan(spec, {}); }),
            "attention.plan: the index of device is -1; it must be from 0 to 2147483647");
}

TEST(Refusals, TensorThatIsNotGiven) {
  EXPECT_EQ(thrown<ValueError>([] { attention({}, {}, {}); }),
            "attention: q is not given; it must be [tokens, query_heads, head_dim]");
}

TEST(Refusals, OnlyAnEmptyTensorMayBeNull) {
  const std::array zeros = {0, 0};
  AttentionPlan plan(kSpec, {});
  const auto schedule = [&](std::int64_t width) {
    plan.schedule(ints(zeros.data(), {2}),
                  BlockTable{ints(nullptr, {1, width}), ints(zeros.data(), {1})});
  };
  EXPECT_NO_THROW(schedule(0));
  EXPECT_EQ(thrown<ValueError>([&] { schedule(3); }),
            "attention.schedule: kv.pages has shape [1, 3] and a null pointer; only an empty "
            "tensor may have one");
}

TEST(Refusals, PlanThatWasMovedFrom) {
  AttentionPlan first(kSpec, {});
  AttentionPlan second = std::move(first);
  EXPECT_EQ(second.take_status(), kStatusOk);
  EXPECT_THROW(first.take_status(), ValueError);  // NOLINT(bugprone-use-after-move)
}

}  // namespace
}  // namespace pagewarp
