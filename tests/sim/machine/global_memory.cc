#include "machine/global_memory.h"

#include <cstring>
#include <iterator>
#include <utility>

#include "machine/fault.h"
#include "machine/shared_memory.h"

namespace pagewarp::sim {
namespace {

constexpr std::size_t kAlignment = 256;
constexpr std::size_t kMaxBytes = std::size_t{1} << 40;
// Follows each allocation, so that an overrun does not land in the next one.
constexpr std::size_t kGapBytes = std::size_t{64} << 10;
// The rest of a larger allocation stays untouched, so that it takes no host memory until used.
constexpr std::size_t kMaxPoisonedBytes = std::size_t{256} << 20;

}  // namespace

void* GlobalMemory::allocate(std::size_t bytes, int device) {
  if (bytes > kMaxBytes) return nullptr;
  Allocation allocation;
  allocation.storage.reset(
      static_cast<u8*>(std::aligned_alloc(kAlignment, round_up(bytes, kAlignment) + kGapBytes)));
  allocation.last_writers.reset(static_cast<u32*>(std::calloc(bytes / 4 + 1, sizeof(u32))));
  if (!allocation.storage || !allocation.last_writers) return nullptr;

  void* memory = allocation.storage.get();
  std::memset(memory, kPoison, lesser(bytes, kMaxPoisonedBytes));
  const auto start = reinterpret_cast<std::uintptr_t>(memory);
  allocation.start = start;
  allocation.bytes = bytes;
  allocation.device = device;
  allocations_.emplace(start, std::move(allocation));
  return memory;
}

void GlobalMemory::release(const void* address) {
  latest_ = nullptr;
  if (allocations_.erase(reinterpret_cast<std::uintptr_t>(address)) == 0) {
    fail(hex(address), " is not the start of an allocation");
  }
}

Allocation& GlobalMemory::find(const void* address, std::size_t bytes) {
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  if (latest_ != nullptr && latest_->holds(start, bytes)) return *latest_;

  const auto above = allocations_.upper_bound(start);
  if (above != allocations_.begin()) {
    Allocation& below = std::prev(above)->second;
    if (below.holds(start, bytes)) return *(latest_ = &below);
    if (start - below.start < below.bytes + kGapBytes) {
      fail("global access out of bounds: ", bytes, " bytes at offset ", start - below.start,
           " of an allocation of ", below.bytes);
    }
  }
  fail("global access out of bounds: ", bytes, " bytes at ", hex(address), ", in no allocation");
}

}  // namespace pagewarp::sim
