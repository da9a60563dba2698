// Cuts a workspace into arrays.
#pragma once

#include <cstddef>

#include "device/types.h"

namespace pagewarp {

/// Hands out consecutive arrays, each a whole number of cache lines. With no memory it only counts
/// their bytes, so one function gives both the size of a workspace and its layout.
class Arena {
 public:
  static constexpr std::size_t kLineBytes = 128;

  explicit Arena(void* base = nullptr) : base_(static_cast<u8*>(base)) {}

  template <class T>
  T* take(std::size_t count) {
    const std::size_t offset = take_bytes(count * sizeof(T));
    return base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + offset);
  }

  /// Returns their offset.
  std::size_t take_bytes(std::size_t bytes) {
    const std::size_t offset = used_;
    used_ += round_up(bytes, kLineBytes);
    return offset;
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  u8* base_;
  std::size_t used_ = 0;
};

}  // namespace pagewarp
