// Test data, on the host and on a device.
#pragma once

#include <bit>
#include <memory>
#include <vector>

#include "runtime/cuda_device.h"

namespace pagewarp::test {

using Words = std::vector<u32>;

class DeviceWords {
 public:
  DeviceWords(CudaDevice& device, const Words& words)
      : device_(device), count_(words.size()), memory_(device.allocate(count_ * sizeof(u32))) {
    device.write(data(), words.data(), count_ * sizeof(u32));
  }

  [[nodiscard]] u32* data() const { return static_cast<u32*>(memory_.get()); }

  [[nodiscard]] Words read() const {
    Words words(count_);
    device_.read(words.data(), data(), count_ * sizeof(u32), nullptr);
    return words;
  }

 private:
  CudaDevice& device_;
  std::size_t count_;
  std::shared_ptr<void> memory_;
};

/// Bits with no pattern that a wrong index could share. No two inputs give the same.
inline u32 scrambled(int index) {
  const u32 product = static_cast<u32>(index + 1) * 0x9E3779B1U;
  return (product ^ (product >> 15)) * 0x2C1B3C6DU;
}

template <class Make>
Words words_from(int count, Make make) {
  Words words(count);
  for (int i = 0; i < count; ++i) words[i] = static_cast<u32>(make(i));
  return words;
}

inline u32 float_bits(double value) { return std::bit_cast<u32>(static_cast<float>(value)); }

/// From -7 to 7, which every format holds, so that all products and sums in the tests are exact.
inline int small_integer(int index) { return static_cast<int>((scrambled(index) >> 16) % 15) - 7; }

}  // namespace pagewarp::test
