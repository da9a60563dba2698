// Runs the kernels of kernels/mistakes.cuh on the simulator, and says what came of it.
#pragma once

#include <string>

#include "kernels/mistakes.h"
#include "pagewarp/error.h"
#include "primitives/device_words.h"
#include "primitives/formats.h"

namespace pagewarp::test {

inline constexpr int kBlocks = 16;
inline constexpr int kReverseWords = kBlocks * kReverseThreads * 4;
inline constexpr const char* kRight = "the right answer";
inline constexpr const char* kWrong = "a wrong answer";

inline constexpr const char* kMistakesProgram =
#include "mistakes_program.inc"
    ;

inline KernelSource reverse_source() {
  return {"reverse", kMistakesProgram, 90, 90, kReverseThreads, kReverseSharedBytes};
}
inline KernelSource pipeline_source() {
  return {"pipeline", kMistakesProgram, 90, 90, kPipelineThreads, kPipelineSharedBytes};
}
inline KernelSource relay_source() {
  return {"relay", kMistakesProgram, 90, 90, kRelayThreads, kRelaySharedBytes};
}

inline CudaDevice& device() { return CudaDevice::get(0); }
inline Kernel load(const KernelSource& source) { return device().load({&source, 1})[0]; }

/// kRight, kWrong, or the simulator's report.
inline std::string outcome(const Kernel& kernel, MistakeArgs args, const Words& expected,
                           Stream stream = nullptr) {
  const DeviceWords out(device(), Words(expected.size()));
  args.out = out.data();
  try {
    device().launch(kernel, kBlocks, &args, stream);
  } catch (const Error& error) {
    return error.what();
  }
  return out.read() == expected ? kRight : kWrong;
}

inline Words reversed_words() {
  return words_from(kReverseWords, [](int i) { return scrambled(i ^ (63 * 4)); });
}

inline std::string reverse_outcome(Mistake mistake, const Kernel& kernel = load(reverse_source()),
                                   Stream stream = nullptr) {
  const DeviceWords in(device(), words_from(kReverseWords, scrambled));
  return outcome(kernel, {.mistake = mistake, .in = in.data()}, reversed_words(), stream);
}

inline TensorMapShape tiles_at(const void* data) {
  return {.data = data,
          .element_bytes = 2,
          .rank = 4,
          .sizes = {64, 64, kPipelineSteps, 1},
          .stride_bytes = {128, kTileBytes, kTileBytes},
          .box = {64, 64, 1, 1}};
}

inline Words pipeline_sums() {
  const Words one_block = words_from(128 * 8, [](int word) {
    const int thread = word / 8;
    const int row = (16 * (thread / 32)) + (thread % 32 / 4) + (8 * (word / 2 % 2));
    const int column = (8 * (word / 4 % 2)) + (2 * (thread % 4)) + (word % 2);
    int sum = 0;
    for (int first = 0; first < kPipelineSteps * 4096; first += 4096) {
      for (int k = first; k < first + 16; ++k)
        sum += small_integer((64 * row) + k) * small_integer((64 * column) + k);
    }
    return float_bits(sum);
  });
  return words_from(kBlocks * 128 * 8,
                    [&](int word) { return one_block[word % one_block.size()]; });
}

inline std::string pipeline_outcome(Mistake mistake,
                                    const Kernel& kernel = load(pipeline_source())) {
  const DeviceWords in(device(), words_from(kPipelineSteps * kTileBytes / 4, [](int i) {
                         return kBF16.code(small_integer(2 * i)) |
                                kBF16.code(small_integer((2 * i) + 1)) << 16;
                       }));
  return outcome(
      kernel,
      {.map = device().tensor_map(tiles_at(in.data())), .mistake = mistake, .in = in.data()},
      pipeline_sums());
}

inline std::string greet_outcome(Mistake mistake) {
  KernelSource source{"greet", kMistakesProgram, 90, 90, 128, 128};
  source.cluster = 2;
  return outcome(load(source), {.mistake = mistake}, Words(kBlocks, float_bits(16)));
}

}  // namespace pagewarp::test
