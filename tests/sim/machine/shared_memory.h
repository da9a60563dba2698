// A block's shared memory, with bounds, and a record of who last stored to each 16 bytes.
#pragma once

#include <vector>

#include "device/types.h"

namespace pagewarp::sim {

/// Bytes of this value are a NaN in every floating-point format, and -1 as an integer.
inline constexpr u8 kPoison = 0xFF;
inline constexpr int kChunkBytes = 16;

using Chunk = Vector<u8, kChunkBytes>;

/// The number of proxy fences that the block had passed at some moment.
using FenceTime = u32;

/// Where TMA and wgmma keep the byte at `address`, for a span of 16 (no swizzle) to 128 bytes.
constexpr u32 swizzled(u32 address, u32 span_bytes) {
  return address ^ (((address >> 7) & (span_bytes / kChunkBytes - 1)) << 4);
}

class SharedMemory {
 public:
  /// The hardware keeps the first kilobyte for itself.
  static constexpr u32 kBase = 1024;

  /// As on hardware, a block's addresses have its rank in its cluster from this bit on.
  static constexpr int kRankShift = 24;

  static constexpr i64 offset_of(u32 address) { return i64{address & ~(7U << kRankShift)} - kBase; }

  SharedMemory(int bytes, int threads);

  /// The bytes at an address. Throws Fault unless they are in bounds and aligned.
  u8* at(u32 address, int bytes, int alignment);

  /// A store through the generic proxy: st.shared or cp.async.
  void store(u32 address, const void* value, int bytes, int alignment, int thread);

  /// A store through the async proxy: TMA.
  void store_async(u32 address, const Chunk& value);

  /// A load through the async proxy: wgmma. Throws Fault if the chunk's last store was generic and
  /// neither its thread nor `thread` has passed or received a proxy fence since.
  Chunk load_async(u32 address, int thread);

  void fence_async_proxy(int thread) { fenced_at_[thread] = ++clock_; }

  /// A barrier carries the latest fence of those that arrive to those that wait.
  void send_fence(FenceTime& carried, int thread) const {
    carried = greater(carried, latest_fence(thread));
  }
  void receive_fence(FenceTime carried, int thread) {
    received_[thread] = greater(received_[thread], carried);
  }

 private:
  struct GenericStore {
    int thread = -1;
    FenceTime time = 0;
  };

  [[nodiscard]] FenceTime latest_fence(int thread) const {
    return greater(fenced_at_[thread], received_[thread]);
  }

  int bytes_;
  std::vector<Chunk> chunks_;
  std::vector<GenericStore> last_store_;
  std::vector<FenceTime> fenced_at_;
  std::vector<FenceTime> received_;
  FenceTime clock_ = 0;
};

}  // namespace pagewarp::sim
