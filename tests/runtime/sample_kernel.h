// A tiny kernel for tests of the compiler, the cache and launches.
#pragma once

#include <string>

#include "runtime/kernel_source.h"

namespace pagewarp::test {

inline constexpr int kSampleThreads = 32;

/// Adds `amount` to one int for each thread. Its argument is a pointer to those ints.
inline KernelSource sample_kernel(int amount, int arch = 90) {
  return {.entry = "add_amount",
          .text =
              "#include \"device/ptx/thread.cuh\"\n"
              "constexpr int kAmount = " +
              std::to_string(amount) + R"(;
struct Args { int* values; };
PW_KERNEL(add_amount, 32, 1, Args) {
  namespace ptx = pagewarp::ptx;
  ptx::wait_for_previous_kernel();
  args.values[ptx::block_index() * 32 + ptx::thread_index()] += kAmount;
}
)",
          .arch = arch,
          .feature_arch = arch,
          .threads = kSampleThreads};
}

}  // namespace pagewarp::test
