// Each mask's words of 32 keys against its definition for one query and one key.
#include "attention/kernels/masks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <random>
#include <string>
#include <vector>

namespace pagewarp::attn {
namespace {

constexpr int kIndex = 1;  // Every request here is the second of its batch.
constexpr int kQueryStart = 3;

/// Hands out arrays, and is a `load` that fails the test outside them.
class Memory {
 public:
  template <class T>
  const T* hold(const std::vector<T>& values) {
    const auto* bytes = reinterpret_cast<const u8*>(values.data());
    return reinterpret_cast<const T*>(
        arrays_.emplace_back(bytes, bytes + (values.size() * sizeof(T))).data());
  }

  [[nodiscard]] auto load() const {
    return [this]<class T>(const T* at) {
      const auto* first = reinterpret_cast<const u8*>(at);
      const bool held = std::ranges::any_of(arrays_, [&](const std::vector<u8>& array) {
        return std::less_equal()(array.data(), first) &&
               std::less_equal()(first + sizeof(T), array.data() + array.size());
      });
      EXPECT_TRUE(held) << "a read outside the mask";
      return held ? *at : T{};
    };
  }

 private:
  std::vector<std::vector<u8>> arrays_;
};

class Mask : public testing::TestWithParam<std::array<int, 2>> {
 protected:
  using Definition = std::function<bool(int i, int j)>;

  /// Half of them are 0.
  std::vector<u8> random_bytes(i64 count) {
    std::vector<u8> bytes(count);
    for (u8& byte : bytes) byte = random() % 2 == 0 ? 0 : static_cast<u8>(random());
    return bytes;
  }

  static bool flag(Flags flags, i64 index) {
    return (flags.packed ? (flags.data[index / 8] >> (index % 8)) & 1 : flags.data[index]) != 0;
  }

  Definition add_custom_mask(bool packed, bool wide_indptr) {
    const int end = 5 + (packed ? ceil_div(queries * keys, 8) : queries * keys);
    const u8* data = memory.hold(random_bytes(end));
    masks.custom = {{data, packed}, end, memory.hold<int>({0, 5, end}), wide_indptr};
    if (wide_indptr) masks.custom.indptr = memory.hold<i64>({0, 5, end});
    return [=, this](int i, int j) { return flag({data + 5, packed}, (i * keys) + j); };
  }

  Definition add_tree_mask(bool packed) {
    const i64 stride = packed ? ceil_div(queries, 8) : queries;
    const u8* data = memory.hold(random_bytes((kQueryStart + queries) * stride));
    masks.tree = {{data, packed}, stride};
    return [=, this](int i, int j) {
      const int draft = j - (keys - queries);
      return draft < 0 || flag({data + ((kQueryStart + i) * stride), packed}, draft);
    };
  }

  template <class Position>
  Definition add_item_mask(int prefix) {
    const int width = std::max(keys - prefix, 0);
    std::vector<Position> table(2 * width);
    for (Position& entry : table) entry = static_cast<Position>(random() % 45);
    masks.items = {memory.hold<int>({0, prefix}), reinterpret_cast<const u8*>(memory.hold(table)),
                   width * i64{sizeof(Position)}, width, sizeof(Position) == 2};
    return [=, this](int i, int j) {
      const int p = i + keys - queries;
      return j <= p && (p < prefix || j < prefix || j > p - table[width + p - prefix]);
    };
  }

  Definition add_block_mask(int block_queries, int block_keys) {
    const int rows = ceil_div(queries, block_queries);
    const int columns = ceil_div(keys, block_keys);
    const u8* data = memory.hold(random_bytes(2 * rows * columns));
    masks.blocks = {data,
                    rows * columns,
                    columns,
                    rows,
                    columns,
                    Divisor::of(block_queries),
                    Divisor::of(block_keys)};
    return [=](int i, int j) {
      return data[((rows + (i / block_queries)) * columns) + (j / block_keys)] != 0;
    };
  }

  [[nodiscard]] bool fits(u32 kind) const {
    return masks.fit(kind, request, kIndex, memory.load());
  }

  /// Words start at any key, those past the last included.
  void expect_matches(u32 kinds, const Definition& visible) const {
    ASSERT_TRUE(fits(kinds));
    for (int i = 0; i < queries; ++i) {
      for (int first = 0; first < keys + 40; first += 3) {
        const u32 bits = masks.bits(kinds, request, kIndex, i, first, memory.load());
        for (int j = first; j < std::min(first + 32, keys); ++j) {
          ASSERT_EQ(((bits >> (j - first)) & 1) != 0, visible(i, j)) << i << ", " << j;
        }
      }
    }
  }

  const int queries = GetParam()[0];
  const int keys = GetParam()[1];
  const Request request{.kv_len = keys, .query_start = kQueryStart, .query_len = queries};
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): runs should repeat.
  Memory memory;
  Masks masks{};
};

TEST_P(Mask, Custom) {
  for (const bool packed : {false, true}) {
    for (const bool wide : {false, true})
      expect_matches(kCustomMask, add_custom_mask(packed, wide));
  }
}

TEST_P(Mask, Tree) {
  for (const bool packed : {false, true}) expect_matches(kTreeMask, add_tree_mask(packed));
}

TEST_P(Mask, Items) {
  for (const int prefix : {0, keys / 3, keys - 1, keys, keys + 9}) {
    expect_matches(kItemMask, add_item_mask<int>(prefix));
    expect_matches(kItemMask, add_item_mask<u16>(prefix));
  }
}

TEST_P(Mask, Blocks) {
  for (const int size : {1, 5, 32, 48, 1 << 30}) {
    expect_matches(kBlockMask, add_block_mask(3, size));
    expect_matches(kBlockMask, add_block_mask(size, 7));
  }
}

TEST_P(Mask, AllFourHideTogether) {
  const std::array each = {add_custom_mask(false, false), add_tree_mask(false),
                           add_item_mask<int>(keys / 2), add_block_mask(4, 9)};
  expect_matches(kAnyMask, [&](int i, int j) {
    return std::ranges::all_of(each, [&](const Definition& visible) { return visible(i, j); });
  });
}

TEST_P(Mask, ATileOfBlocksIsSeenIfAnyOfItsPairsIs) {
  const Definition visible = add_block_mask(4, 9);
  for (int draw = 0; draw < 500; ++draw) {
    const int first = static_cast<int>(random() % queries);
    const int last = std::min(first + (draw % 7), queries - 1);
    const int begin = static_cast<int>(random() % keys);
    const int end = std::min(begin + (draw % 20), keys);
    bool any = false;
    for (int i = first; i <= last; ++i) {
      for (int j = begin; j < end; ++j) any = any || visible(i, j);
    }
    ASSERT_EQ(masks.blocks.any(kIndex, first, last, {begin, end}, memory.load()), any);
  }
}

TEST_P(Mask, ACustomMaskMustLieInsideItsData) {
  for (const bool packed : {false, true}) {
    add_custom_mask(packed, true);
    const i64 end = masks.custom.bytes;
    constexpr i64 kHuge = std::numeric_limits<i64>::max();
    for (const std::vector<i64>& indptr : std::vector<std::vector<i64>>{
             {0, 6, end}, {0, 6, end + 1}, {0, -1, end}, {0, end, 5}, {0, -kHuge, kHuge}}) {
      masks.custom.indptr = memory.hold(indptr);
      EXPECT_FALSE(fits(kCustomMask)) << indptr[1] << " to " << indptr[2];
    }
  }
}

TEST_P(Mask, TablesThatAreOneShortDoNotFit) {
  add_item_mask<int>(keys / 2);
  --masks.items.width;
  EXPECT_FALSE(fits(kItemMask));
  for (int* blocks : {&masks.blocks.query_blocks, &masks.blocks.key_blocks}) {
    add_block_mask(4, 9);
    --*blocks;
    EXPECT_FALSE(fits(kBlockMask));
  }
}

INSTANTIATE_TEST_SUITE_P(QueriesAndKeys, Mask,
                         testing::Values(std::array{1, 1}, std::array{1, 97}, std::array{13, 64},
                                         std::array{70, 70}, std::array{41, 131},
                                         std::array{50, 9}),
                         [](const auto& each) {
                           return std::to_string(each.param[0]) + "_" +
                                  std::to_string(each.param[1]);
                         });

}  // namespace
}  // namespace pagewarp::attn
