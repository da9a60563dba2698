// Runs a case on device 0, which is a GPU or the simulator.
#pragma once

#include <gtest/gtest.h>

#include <climits>
#include <string>

#include "core/environment.h"
#include "kernels/args.h"
#include "primitives/device_words.h"
#include "primitives/formats.h"
#include "runtime/setup_error.h"

namespace pagewarp::test {

/// What an output holds before its kernel runs.
inline constexpr u32 kUnwritten = 0xEEEEEEEE;

struct Entry {
  const char* name;
  const char* program;
  int threads;
  int cluster = 1;

  [[nodiscard]] KernelSource source(int arch, int newest_features = INT_MAX) const {
    return {.entry = name,
            .text = program,
            .arch = arch,
            .feature_arch = lesser(arch, newest_features),
            .threads = threads,
            .shared_bytes = kSharedBytes,
            .cluster = cluster};
  }
};

/// Words for `rows` rows of threads, from `make(row, thread)`.
template <class Make>
Words rows_from(int rows, Make make) {
  return words_from(rows * kThreads, [&](int i) { return make(i / kThreads, i % kThreads); });
}

/// The word of `scrambled_rows` in this place.
inline u32 scrambled_at(int row, int thread) { return scrambled((row * kThreads) + thread); }
inline Words scrambled_rows(int rows) { return rows_from(rows, scrambled_at); }

class Differences {
 public:
  /// Counts one, and says whether it is among the few to describe in `shown`.
  bool add() { return ++count_ <= 8; }

  [[nodiscard]] testing::AssertionResult out_of(std::size_t words) const {
    if (count_ == 0 && words > 0) return testing::AssertionSuccess();
    return testing::AssertionFailure() << count_ << " of " << words << " words are wrong" << shown;
  }

  testing::Message shown;

 private:
  int count_ = 0;
};

inline testing::AssertionResult same_words(const Words& actual, const Words& expected) {
  Differences differences;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (actual.at(i) == expected[i] || !differences.add()) continue;
    differences.shown << "\n  row " << std::dec << i / kThreads << ", thread " << i % kThreads
                      << ": 0x" << std::hex << actual[i] << ", not 0x" << expected[i];
  }
  return differences.out_of(expected.size());
}

class PrimitiveTest : public testing::Test {
 protected:
  void SetUp() override {
    try {
      device_ = &CudaDevice::get(0);
    } catch (const NoGpuError& error) {
      if (environment("PAGEWARP_REQUIRE_GPU") == "1") FAIL() << error.what();
      GTEST_SKIP() << "there is no GPU, and the simulator is not selected: " << error.problem();
    }
  }

  [[nodiscard]] CudaDevice& device() const { return *device_; }

  struct Grid {
    int blocks = 1;
    int launches = 1;
    u32 initial_word = kUnwritten;
  };

  void limit_features_to(int arch) { newest_features_ = arch; }

  [[nodiscard]] testing::AssertionResult run(const Entry& entry, const Args& args, const Words& in,
                                             const Words& expected, Grid grid) const {
    return same_words(output_of(entry, args, in, expected.size(), grid), expected);
  }

  [[nodiscard]] Words output_of(const Entry& entry, Args args, const Words& in,
                                std::size_t out_words, Grid grid) const {
    const KernelSource source = entry.source(device().limits().arch, newest_features_);
    const Kernel kernel = device().load({&source, 1})[0];
    const DeviceWords input(device(), in);
    const DeviceWords output(device(), Words(out_words, grid.initial_word));
    args.in = input.data();
    args.out = output.data();
    args.in_words = static_cast<int>(in.size());
    args.out_words = static_cast<int>(out_words);
    for (int i = 0; i < grid.launches; ++i) device().launch(kernel, grid.blocks, &args, nullptr);
    return output.read();
  }

 private:
  CudaDevice* device_ = nullptr;
  int newest_features_ = INT_MAX;
};

/// What the consumers of a handover write: the rows of the threads 64 below them.
inline Words handed_over_rows() {
  return rows_from(kHandovers, [](int row, int thread) {
    return thread < 64 ? kUnwritten : scrambled_at(row, thread - 64);
  });
}

/// The row of A and of the accumulator that a thread holds in its upper (0) or lower (1) half.
inline int fragment_row(int thread, int half) {
  return (16 * (thread / 32)) + (thread % 32 / 4) + (8 * half);
}

/// The column of accumulator register `i`.
inline int fragment_column(int thread, int i) {
  return (8 * (i / 4)) + (2 * (thread % 4)) + (i % 2);
}

// The matrices that the tensor-core tests multiply.

inline int a_value(int m, int k) { return small_integer((m * 256) + k); }
inline int b_value(int n, int k) { return small_integer(100000 + (n * 256) + k); }

/// Register `r` of A for the `step`th 32 bytes of K.
inline u32 a_register(const Format& format, int thread, int r, int step) {
  const int bytes = element_bytes(format.type);
  const int first_byte = (32 * step) + (16 * (r / 2)) + (4 * (thread % 4));
  u32 word = 0;
  for (int byte = 0; byte < 4; byte += bytes) {
    word |= format.code(a_value(fragment_row(thread, r % 2), (first_byte + byte) / bytes))
            << (8 * byte);
  }
  return word;
}

/// What accumulator register `i` gains from these values of K.
inline int product_at(int thread, int i, int first_k, int depth) {
  int sum = 0;
  for (int k = first_k; k < first_k + depth; ++k) {
    sum += a_value(fragment_row(thread, i / 2 % 2), k) * b_value(fragment_column(thread, i), k);
  }
  return sum;
}

}  // namespace pagewarp::test
