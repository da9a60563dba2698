// An estimate of a Hopper product's time with one tile, for each way to split its depth.
#pragma once

#include "gemm/formats.h"

namespace pagewarp::gemm {

/// A shape, and the nanoseconds that one of its steps takes on an H100's SM if no load waits.
struct Timed {
  Shape shape;
  double step_ns;
  double crowded_step_ns = step_ns;  ///< While the SM has two blocks.
};

/// Blocks run in waves, each as slow as its busiest SM or as its loads.
class Estimate {
 public:
  Estimate(const Form& form, const Sizes& sizes, const DeviceLimits& limits, const Timed& tile);

  /// Those of single blocks, even in a cluster.
  [[nodiscard]] int tiles() const { return tiles_; }

  /// The blocks of a full wave.
  [[nodiscard]] int slots() const { return slots_; }

  /// No way to split the product is estimated at less.
  [[nodiscard]] double least_ns() const;

  /// Infinite if the largest workspace does not hold the partial sums.
  [[nodiscard]] double ns(const Splits& splits) const;

 private:
  [[nodiscard]] double step_ns(int blocks, bool crowded) const;
  [[nodiscard]] double waves_ns(int blocks, int steps, bool crowded) const;

  const Timed& tile_;
  int sms_;
  int slots_;
  int tiles_;
  int steps_;
  double outputs_;     ///< Of a tile, padding included.
  double part_bytes_;  ///< Of the sums of one split of a tile.
  double loads_;  ///< The fourth powers of the memory's and L2's times for one step of one block.
};

}  // namespace pagewarp::gemm
