// Bringing a kernel's arguments into the constant cache while the previous kernel still runs.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// Reads each line of the first `kBytes`, whose misses would otherwise come one after another.
/// It overwrites the thread's own word `scratch`, only so that the reads are not dropped.
template <int kBytes, class Args>
PW_INLINE void touch_arguments(const Args& args, ptx::SharedAddress scratch) {
  constexpr int kLineBytes = 64;
  const auto* bytes = reinterpret_cast<const u8*>(&args);
  // Reads at fixed and at computed addresses go through different caches.
  u32 bits = bytes[lesser(lane_index(), (kBytes - 1) / kLineBytes) * kLineBytes];
  PW_UNROLL
  for (int i = 0; i < kBytes; i += kLineBytes) bits ^= bytes[i];
  ptx::store_shared(scratch, bits);
  ptx::sync_warp();
}

}  // namespace pagewarp::attn
