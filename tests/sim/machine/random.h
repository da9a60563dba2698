// Seeded choices that are the same on every platform, which the standard distributions are not.
#pragma once

#include "device/types.h"

namespace pagewarp::sim {

class Random {
 public:
  explicit Random(u64 seed) : state_(seed) {}

  /// A number in [0, count), from the high half of a linear congruential generator.
  int below(int count) {
    state_ = state_ * 6364136223846793005ULL + 1442695040888963407ULL;
    return static_cast<int>(((state_ >> 32) * static_cast<u64>(count)) >> 32);
  }

  bool one_in(int count) { return below(count) == 0; }

 private:
  u64 state_;
};

}  // namespace pagewarp::sim
