// Device memory: host memory from cuMemAlloc, and nothing else.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>

#include "device/types.h"

namespace pagewarp::sim {

struct Allocation {
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  std::uintptr_t start = 0;
  std::size_t bytes = 0;
  int device = 0;
  std::unique_ptr<u8, Free> storage;
  std::unique_ptr<u32, Free> last_writers;  ///< For each 4 bytes, the id of a launch, or 0.

  [[nodiscard]] bool holds(std::uintptr_t address, std::size_t count) const {
    return address >= start && count <= bytes && address - start <= bytes - count;
  }
};

class GlobalMemory {
 public:
  /// Poisoned bytes at a multiple of 256, or null if the host has no room.
  void* allocate(std::size_t bytes, int device);
  void release(const void* address);

  /// The allocation that holds all these bytes. Throws Fault if there is none.
  Allocation& find(const void* address, std::size_t bytes);

 private:
  std::map<std::uintptr_t, Allocation> allocations_;
  Allocation* latest_ = nullptr;
};

}  // namespace pagewarp::sim
