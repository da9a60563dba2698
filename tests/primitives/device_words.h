// Test data, on the host and on a device.
#pragma once

#include <bit>
#include <cstdlib>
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

/// From -7 to 7, so that every product and sum in the tests is exact.
inline int small_integer(int index) { return static_cast<int>((scrambled(index) >> 16) % 15) - 7; }

/// A small integer in a 16-bit type.
inline u32 encode(Element type, int value) {
  const u32 bits = float_bits(value);
  if (type == Element::kBF16 || value == 0) return bits >> 16;
  return (value < 0 ? 0x8000 : 0) | ((float_bits(std::abs(value)) >> 13) - ((127 - 15) << 10));
}

}  // namespace pagewarp::test
