#include <array>
#include <span>
#include <utility>

#include "primitives/programs.h"
#include "primitives/sparse.h"

namespace pagewarp::test {
namespace {

constexpr int kDepthBytes = 32 * kWgmmaSteps;
constexpr int kABytes = 64 * kDepthBytes;
constexpr int kNoSwizzle = 16;

using Formats = std::span<const Format>;

class Hopper : public PrimitiveTest {
 protected:
  void SetUp() override {
    PrimitiveTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (device().limits().arch != 90) GTEST_SKIP() << "these instructions need sm_90";
  }

  [[nodiscard]] testing::AssertionResult gives(const Args& args, const Words& in,
                                               const Words& expected) const {
    return run(kHopperCases, args, in, expected, {});
  }

  void expect_box(std::array<int, 4> at, int target_offset, int element_bytes) const;
  void expect_product(Case which, int n, int span_bytes, Formats formats = kWideFormats) const;
  void expect_sparse_product(Case which, const Format& format) const;
};

TEST_F(Hopper, MbarrierPhases) {
  EXPECT_TRUE(gives({.which = Case::kMbarrier}, scrambled_rows(kHandovers), handed_over_rows()));
}

TEST_F(Hopper, ArrivalAfterCopiesCountsOnceTheyHaveLanded) {
  EXPECT_TRUE(
      gives({.which = Case::kArriveAfterCopies}, scrambled_rows(kHandovers), handed_over_rows()));
}

TEST_F(Hopper, StoreMatrices) {
  Words expected(4 * kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    const int lane = thread % 32;
    for (int word = 0; word < 4; ++word) {
      expected[(4 * (thread * 5 % kThreads)) + word] =
          scrambled_at(lane / 8, thread - lane + (4 * (lane % 8)) + word);
    }
  }
  EXPECT_TRUE(gives({.which = Case::kStoreMatrices}, scrambled_rows(4), expected));
}

TEST_F(Hopper, StoreMatricesTransposed) {
  Words expected(4 * kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    const int lane = thread % 32;
    for (int i = 0; i < 8; ++i) {
      const u32 pair = scrambled_at(lane / 8, thread - lane + (4 * i) + (lane % 8 / 2));
      expected[(4 * (thread * 5 % kThreads)) + (i / 2)] |= (pair >> (16 * (lane % 2)) & 0xFFFF)
                                                           << (16 * (i % 2));
    }
  }
  EXPECT_TRUE(gives({.which = Case::kStoreTransposed}, scrambled_rows(4), expected));
}

TEST_F(Hopper, BlocksOfAClusterSendEachOtherWords) {
  constexpr int kBlocks = 4;
  constexpr int kBlockWords = 5 * kThreads;
  const Words expected = words_from(kBlocks * kBlockWords, [](int word) {
    return static_cast<u32>((((word / kBlockWords) ^ 1) * kBlockWords) + (word % kBlockWords));
  });
  EXPECT_TRUE(run(kSendWords, {}, {0}, expected, {.blocks = kBlocks}));
}

TEST_F(Hopper, BlocksOfAClusterShareTheirBoxes) {
  constexpr int kBlocks = 6;
  constexpr int kRoundWords = kBlocks * 8 * 32;
  const DeviceWords source(device(), words_from(kHandovers * kRoundWords, scrambled));
  const TensorMap map = device().tensor_map({.data = source.data(),
                                             .element_bytes = 1,
                                             .rank = 4,
                                             .sizes = {128, 8 * kBlocks, kHandovers, 1},
                                             .stride_bytes = {128, 4 * kRoundWords, 16},
                                             .box = {128, 8, 1, 1}});
  const Words expected = words_from(kBlocks * kHandovers * kSharedBoxWords, [](int i) {
    const int word = i % kSharedBoxWords;
    const int round = i / kSharedBoxWords % kHandovers;
    const int cluster = i / kSharedBoxWords / kHandovers / 2;
    return scrambled((round * kRoundWords) + (cluster * kSharedBoxWords) +
                     (word ^ (word / 32 % 8 * 4)));
  });
  EXPECT_TRUE(run(kShareBoxes, {.map = map}, {0}, expected, {.blocks = kBlocks}));
}

TEST_F(Hopper, TmaCopiesARunAtAnyMultipleOf16) {
  const Words expected = words_from(164, [](int word) { return scrambled(word + 4); });
  for (const Case which : {Case::kTmaCopy, Case::kTmaCopyStreaming}) {
    EXPECT_TRUE(gives({.which = which, .target_offset = 48}, words_from(168, scrambled), expected));
  }
}

TEST_F(Hopper, MovingRegistersKeepsTheirValues) {
  const Words expected = words_from(
      kRegisterThreads, [](int thread) { return scrambled(thread) + (thread < 128 ? 24 : 240); });
  EXPECT_TRUE(run(kMoveRegisters, {}, scrambled_rows(3), expected, {}));
}

/// Loads 128 bytes x 8 x 2 x 1 from an array of 208 bytes x 12 x 3 x 2, whose strides have gaps and
/// are not in order.
void Hopper::expect_box(std::array<int, 4> at, int target_offset, int element_bytes) const {
  const Words array = words_from(6144, scrambled);
  const DeviceWords source(device(), array);
  const TensorMap map = device().tensor_map({.data = source.data(),
                                             .element_bytes = element_bytes,
                                             .rank = 4,
                                             .sizes = {208U / element_bytes, 12, 3, 2},
                                             .stride_bytes = {768, 256, 12288},
                                             .box = {128U / element_bytes, 8, 2, 1}});
  const Words expected = words_from(16 * 32, [&](int word) {
    const int row = word / 32;
    const int chunk = (word % 32 / 4) ^ ((row + (target_offset / 128)) % 8);
    const int byte = (at[0] * element_bytes) + (16 * chunk) + (4 * (word % 4));
    const int y = at[1] + (row % 8);
    const int z = at[2] + (row / 8);
    const bool inside =
        byte >= 0 && byte < 208 && y >= 0 && y < 12 && z >= 0 && z < 3 && at[3] >= 0 && at[3] < 2;
    return inside ? array[(byte + (768 * y) + (256 * z) + (12288 * at[3])) / 4] : 0;
  });
  const Args args{.map = map,
                  .which = Case::kTma,
                  .coordinates = {at[0], at[1], at[2], at[3]},
                  .target_offset = target_offset};
  EXPECT_TRUE(gives(args, {0}, expected));
}

TEST_F(Hopper, TmaSwizzles) { expect_box({8, 3, 1, 1}, 1024, 2); }
TEST_F(Hopper, TmaOfBytes) { expect_box({32, 3, 1, 1}, 0, 1); }
TEST_F(Hopper, TmaOfBytesGivesZerosPastTheEnds) { expect_box({128, 7, 2, 0}, 0, 1); }
TEST_F(Hopper, TmaSwizzlesByAddressNotByRowOfTheBox) { expect_box({0, 0, 0, 0}, 384, 2); }
TEST_F(Hopper, TmaGivesZerosPastTheEnds) { expect_box({64, 7, 2, 0}, 0, 2); }
TEST_F(Hopper, TmaGivesZerosBeforeTheStarts) { expect_box({-16, -3, -1, 1}, 0, 2); }
TEST_F(Hopper, TmaCountsTheBytesOfABoxThatIsWhollyOutside) { expect_box({0, 0, 0, -1}, 0, 2); }

/// A matrix in shared memory: lines along its major axis, cut into panels `span_bytes` wide.
struct Panels {
  int start;
  int lines;
  int span_bytes;

  [[nodiscard]] int panel_bytes() const { return lines * span_bytes; }

  [[nodiscard]] int unswizzled(int line, int byte) const {
    return start + (byte / span_bytes * panel_bytes()) + (line * span_bytes) + (byte % span_bytes);
  }

  void put(Words& image, int line, int byte_in_line, u32 bits) const {
    const int lines_per_step = 128 / span_bytes;
    const int byte =
        unswizzled(line, byte_in_line) ^ (16 * (line / lines_per_step % (span_bytes / 16)));
    image[byte / 4] |= bits << (8 * (byte % 4));
  }

  [[nodiscard]] u64 descriptor(int step, bool k_major) const {
    const u64 mode = span_bytes == 128 ? 1 : span_bytes == 64 ? 2 : span_bytes == 32 ? 3 : 0;
    const u64 address = k_major ? unswizzled(0, 32 * step) : unswizzled(16 * step, 0);
    u64 leading = k_major && mode != 0 ? 16 : panel_bytes();
    u64 stride = u64{8} * span_bytes;
    if (!k_major && mode == 0) std::swap(leading, stride);
    return address >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62;
  }
};

struct Operands {
  Args args;
  Words image;
};

/// A fills the start of shared memory, as a matrix or as rows of registers, and B follows.
Operands lay_out(Case which, const Format& format, int n, int span_bytes) {
  const int bytes = element_bytes(format.type);
  const int depth = kDepthBytes / bytes;
  const bool in_registers =
      which == Case::kWgmmaRegisters || which == Case::kWgmmaWidest || which == Case::kWgmmaSparse;
  const bool k_major = which != Case::kWgmmaRegisters && which != Case::kWgmmaTransposed;
  const Panels a{0, 64, span_bytes};
  const Panels b{kABytes, k_major ? n : depth, span_bytes};
  Operands operands{{.which = which, .type = format.type}};
  if (in_registers) {
    operands.image = rows_from(4 * kWgmmaSteps, [&](int row, int thread) {
      return a_register(format, thread, row % 4, row / 4);
    });
  }
  operands.image.resize((kABytes + (n * kDepthBytes)) / 4);
  const auto code = [&](int value) {
    const bool integers = which == Case::kWgmmaInt8 || which == Case::kWgmmaInt8Registers;
    return integers ? static_cast<u32>(18 * value) & 0xFF : format.code(value);
  };
  for (int k = 0; k < depth; ++k) {
    for (int m = 0; m < 64 && !in_registers; ++m)
      a.put(operands.image, m, bytes * k, code(a_value(m, k)));
    for (int i = 0; i < n; ++i)
      b.put(operands.image, k_major ? i : k, bytes * (k_major ? k : i), code(b_value(i, k)));
  }
  for (int step = 0; step < kWgmmaSteps; ++step) {
    operands.args.a_descriptors[step] = a.descriptor(step, true);
    operands.args.b_descriptors[step] = b.descriptor(step, k_major);
  }
  return operands;
}

void Hopper::expect_product(Case which, int n, int span_bytes, Formats formats) const {
  const int depth = kDepthBytes / element_bytes(formats[0].type);
  const Words expected = rows_from(
      n / 2, [&](int i, int thread) { return float_bits(product_at(thread, i, 0, depth)); });
  for (const Format& format : formats) {
    const auto [args, image] = lay_out(which, format, n, span_bytes);
    EXPECT_TRUE(gives(args, image, expected)) << format.name;
  }
}

TEST_F(Hopper, WgmmaKMajorSwizzle128) { expect_product(Case::kWgmmaShared, 48, 128); }
TEST_F(Hopper, WgmmaKMajorSwizzle64) { expect_product(Case::kWgmmaShared, 48, 64); }
TEST_F(Hopper, WgmmaKMajorSwizzle32) { expect_product(Case::kWgmmaShared, 48, 32); }
TEST_F(Hopper, WgmmaKMajorUnswizzled) { expect_product(Case::kWgmmaShared, 48, kNoSwizzle); }
TEST_F(Hopper, WgmmaNMajorSwizzle128) { expect_product(Case::kWgmmaTransposed, 128, 128); }
TEST_F(Hopper, WgmmaNMajorSwizzle64) { expect_product(Case::kWgmmaTransposed, 128, 64); }
TEST_F(Hopper, WgmmaNMajorSwizzle32) { expect_product(Case::kWgmmaTransposed, 128, 32); }
TEST_F(Hopper, WgmmaNMajorUnswizzled) { expect_product(Case::kWgmmaTransposed, 128, kNoSwizzle); }
TEST_F(Hopper, WgmmaFromRegistersNMajor) { expect_product(Case::kWgmmaRegisters, 128, 128); }
TEST_F(Hopper, WgmmaFromRegistersKMajorWidest) { expect_product(Case::kWgmmaWidest, 256, 128); }

TEST_F(Hopper, WgmmaOfFp8Swizzle128) { expect_product(Case::kWgmmaShared, 48, 128, kFp8Formats); }
TEST_F(Hopper, WgmmaOfFp8Swizzle64) { expect_product(Case::kWgmmaShared, 48, 64, kFp8Formats); }
TEST_F(Hopper, WgmmaOfFp8FromRegisters) {
  expect_product(Case::kWgmmaWidest, 256, 128, kFp8Formats);
}

TEST_F(Hopper, WgmmaOfBytes) {
  const Words expected = rows_from(
      24, [](int i, int thread) { return 18 * 18 * product_at(thread, i, 0, kDepthBytes); });
  const auto [args, image] = lay_out(Case::kWgmmaInt8, kE4M3, 48, 128);
  EXPECT_TRUE(gives(args, image, expected));
}

TEST_F(Hopper, WgmmaOfBytesFromRegisters) {
  const Words expected =
      rows_from(24, [](int i, int thread) { return 18 * product_at(thread, i, 0, kDepthBytes); });
  auto [args, image] = lay_out(Case::kWgmmaInt8Registers, kE4M3, 48, 128);
  const Words registers = rows_from(4 * kWgmmaSteps, [](int row, int thread) {
    const u32 codes = a_register(kE4M3, thread, row % 4, row / 4);
    u32 word = 0;
    for (int shift = 0; shift < 32; shift += 8) {
      const auto value = static_cast<int>(kE4M3.value((codes >> shift) & 0xFF));
      word |= (static_cast<u32>(value) & 0xFF) << shift;
    }
    return word;
  });
  std::ranges::copy(registers, image.begin());
  EXPECT_TRUE(gives(args, image, expected));
}

void Hopper::expect_sparse_product(Case which, const Format& format) const {
  const int survivors = kDepthBytes / 2 / element_bytes(format.type);
  const Words expected = rows_from(
      24, [&](int i, int thread) { return float_bits(sparse_product_at(thread, i, survivors)); });
  auto [args, image] = lay_out(which, format, 48, 128);
  const Words positions = rows_from(kSparseSteps, [&](int step, int thread) {
    return positions_word(format, thread, step, step % 2);
  });
  image.insert(image.end(), positions.begin(), positions.end());
  EXPECT_TRUE(gives(args, image, expected));
}

TEST_F(Hopper, SparseWgmmaOfF16) { expect_sparse_product(Case::kWgmmaSparse, kF16); }
TEST_F(Hopper, SparseWgmmaOfBF16) { expect_sparse_product(Case::kWgmmaSparse, kBF16); }
TEST_F(Hopper, SparseWgmmaOfE4M3) { expect_sparse_product(Case::kWgmmaSparse, kE4M3); }
TEST_F(Hopper, SparseWgmmaFromShared) { expect_sparse_product(Case::kWgmmaSparseShared, kE4M3); }

TEST_F(Hopper, WgmmaGroupsFinishInOrder) {
  const Words expected = rows_from(16, [](int row, int thread) {
    return float_bits(product_at(thread, row % 8, 16 * (row / 8), 16));
  });
  const auto [args, image] = lay_out(Case::kWgmmaGroups, kBF16, 16, 128);
  EXPECT_TRUE(gives(args, image, expected));
}

}  // namespace
}  // namespace pagewarp::test
