// Runs a case on device 0, which is a GPU or the simulator.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "core/environment.h"
#include "kernels/args.h"
#include "primitives/device_words.h"
#include "runtime/setup_error.h"

namespace pagewarp::test {

/// What an output holds before its kernel runs.
inline constexpr u32 kUnwritten = 0xEEEEEEEE;

struct Entry {
  const char* name;
  const char* program;
  int threads;

  [[nodiscard]] KernelSource source(int arch) const {
    return {name, program, arch, arch, threads, kSharedBytes};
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

inline testing::AssertionResult same_words(const Words& actual, const Words& expected) {
  if (expected.empty() || actual.size() != expected.size())
    return testing::AssertionFailure() << "the sizes are wrong";
  constexpr int kShown = 8;
  int wrong = 0;
  testing::Message first;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] || ++wrong > kShown) continue;
    first << "\n  row " << std::dec << i / kThreads << ", thread " << i % kThreads << ": 0x"
          << std::hex << actual[i] << ", not 0x" << expected[i];
  }
  if (wrong == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << wrong << " of " << actual.size() << " words differ" << first;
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

  [[nodiscard]] testing::AssertionResult run(const Entry& entry, Args args, const Words& in,
                                             const Words& expected, Grid grid) const {
    const KernelSource source = entry.source(device().limits().arch);
    const Kernel kernel = device().load({&source, 1})[0];
    const DeviceWords input(device(), in);
    const DeviceWords output(device(), Words(expected.size(), grid.initial_word));
    args.in = input.data();
    args.out = output.data();
    args.in_words = static_cast<int>(in.size());
    args.out_words = static_cast<int>(expected.size());
    for (int i = 0; i < grid.launches; ++i) device().launch(kernel, grid.blocks, &args, nullptr);
    return same_words(output.read(), expected);
  }

 private:
  CudaDevice* device_ = nullptr;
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

/// Register `r` of A for the 16 values of K from `first_k`.
inline u32 a_register(Element type, int thread, int r, int first_k) {
  const int m = fragment_row(thread, r % 2);
  const int k = first_k + (8 * (r / 2)) + (2 * (thread % 4));
  return encode(type, a_value(m, k)) | encode(type, a_value(m, k + 1)) << 16;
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
