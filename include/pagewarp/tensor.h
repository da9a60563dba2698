// Borrowed views of the caller's memory. pagewarp never owns or copies a tensor.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace pagewarp {

enum class DType : std::uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3,
  kFloat8E5M2,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kBool,
};

enum class DeviceKind : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {DeviceKind::kCuda, index}; }
  friend constexpr bool operator==(Device, Device) = default;
};

/// A `cudaStream_t` or `CUstream`. Null is the default stream. CPU calls ignore it.
using Stream = void*;

/// A strided array. Strides count elements. A default-constructed view means "not given".
struct TensorView {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DType dtype = DType::kUInt8;
  Device device;
  int rank = -1;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  /// A row-major view. Throws ValueError past kMaxRank axes.
  static TensorView contiguous(const void* data, DType dtype, Device device,
                               std::initializer_list<std::int64_t> shape);

  [[nodiscard]] bool given() const { return rank >= 0; }
};

}  // namespace pagewarp
