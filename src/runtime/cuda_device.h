// A GPU, through the driver API. Every member may be called from any thread.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device/types.h"
#include "pagewarp/tensor.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp {

/// A loaded kernel. Modules are never unloaded, so it stays valid for the life of the process.
struct Kernel {
  void* function = nullptr;
  int threads = 0;
  int shared_bytes = 0;
  bool dependent_launch = false;  ///< It may start before the previous kernel has ended.
  int cluster = 1;
};

/// A box of a strided array of up to five axes, innermost first, for TMA. The box lands in shared
/// memory with the 128-byte swizzle, and elements outside the array read as zero.
struct TensorMapShape {
  const void* data = nullptr;
  int element_bytes = 0;  ///< 1 or 2.
  int rank = 0;
  std::array<std::uint64_t, 5> sizes{};
  std::array<std::uint64_t, 4> stride_bytes{};  ///< Of axes 1 and up.
  std::array<std::uint32_t, 5> box{};
};

class CudaDevice {
 public:
  /// Loads the driver on first use. Throws Error, with the remedy, if there is no such GPU.
  static CudaDevice& get(int index);

  /// The hardware's own limits, before `apply_kernel_set`.
  [[nodiscard]] const DeviceLimits& limits() const;

  /// What kernels are chosen for: those limits under PAGEWARP_KERNELS as it is set now.
  [[nodiscard]] DeviceLimits usable_limits() const { return apply_kernel_set(limits()); }
  [[nodiscard]] const std::string& name() const;

  /// Finds each kernel in memory, else in the disk cache, else compiles the missing ones in
  /// parallel. It may be called while a stream is being captured.
  std::vector<Kernel> load(std::span<const KernelSource> sources);

  /// Launches `blocks` blocks of a kernel whose only parameter is `*args`.
  void launch(const Kernel& kernel, int blocks, const void* args, Stream stream);

  [[nodiscard]] TensorMap tensor_map(const TensorMapShape& shape);

  /// Copies device memory to the host, in stream order, and waits for it.
  void read(void* host, const void* device, std::size_t bytes, Stream stream);

  /// Zeroes device memory, in stream order.
  void zero(void* device, std::size_t bytes, Stream stream);

  /// Copies host memory to the device on the default stream, and waits for it.
  void write(void* device, const void* host, std::size_t bytes);

  /// At least one byte of device memory, for self-checks and tests. Operations allocate nothing.
  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes);

 private:
  struct State;
  explicit CudaDevice(State* state) : state_(state) {}
  State* state_;
};

}  // namespace pagewarp
