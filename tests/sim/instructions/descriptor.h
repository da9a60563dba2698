// A wgmma operand in shared memory, found through its matrix descriptor.
#pragma once

#include <vector>

#include "machine/shared_memory.h"

namespace pagewarp::sim {

/// `width` x `depth` units of 16 bits, where `width` is M or N.
class SharedOperand {
 public:
  SharedOperand() = default;

  /// Reads it for `thread`. Throws Fault for a bad descriptor, a bad address or a missing fence.
  SharedOperand(SharedMemory& shared, u64 descriptor, int width, int depth, bool k_major,
                int thread);

  /// Throws Fault if shared memory no longer holds what was read.
  void check_unchanged(SharedMemory& shared) const;

  [[nodiscard]] u16 at(int mn, int k) const { return elements_[mn * mn_stride_ + k * k_stride_]; }

 private:
  std::vector<u32> addresses_;  ///< Of each chunk of `elements_`.
  std::vector<u16> elements_;
  int mn_stride_ = 0;
  int k_stride_ = 0;
};

}  // namespace pagewarp::sim
