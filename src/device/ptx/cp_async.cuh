// Asynchronous copies from global to shared memory (sm_80 and later).
#pragma once

#include "device/ptx/memory.cuh"
#include "device/types.h"

namespace pagewarp::ptx {

/// Starts a copy of 16 bytes. If `valid` is false it writes zeros, and `source` is not read.
PW_INLINE void copy_async(SharedAddress target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

/// The same for 8 bytes, for rows that are not aligned to 16.
PW_INLINE void copy_async_half(SharedAddress target, const void* source, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 8 : 0)
               : "memory");
}

/// The same for 4 bytes.
PW_INLINE void copy_async_word(SharedAddress target, const void* source, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 4 : 0)
               : "memory");
}

/// An L2 policy for data that is read once: its lines are the first to be evicted.
PW_INLINE u64 streaming_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

PW_INLINE u64 normal_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// The copies of 16 and 4 bytes, under an L2 policy.
PW_INLINE void copy_async(SharedAddress target, const void* source, bool valid, u64 policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(target),
      "l"(source), "r"(valid ? 16 : 0), "l"(policy)
      : "memory");
}

PW_INLINE void copy_async_word(SharedAddress target, const void* source, bool valid, u64 policy) {
  asm volatile("cp.async.ca.shared.global.L2::cache_hint [%0], [%1], 4, %2, %3;" ::"r"(target),
               "l"(source), "r"(valid ? 4 : 0), "l"(policy)
               : "memory");
}

/// Closes a group of this thread's copies. The group may be empty.
PW_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most the `kPending` newest groups of this thread are unfinished.
template <int kPending>
PW_INLINE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace pagewarp::ptx
