// The tensor memory accelerator (sm_90): copies of whole boxes that complete on an mbarrier.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/types.h"

namespace pagewarp::ptx {

/// `map` is part of the kernel's arguments, here and below.
PW_INLINE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Copies the box at these coordinates of a four-axis map, innermost first. The whole box's bytes
/// are counted on `barrier`, also where it lies outside the array.
PW_INLINE void tma_load(SharedAddress target, const TensorMap& map, int c0, int c1, int c2, int c3,
                        SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target),
      "l"(&map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(barrier)
      : "memory");
}

/// The same, under an L2 policy.
PW_INLINE void tma_load(SharedAddress target, const TensorMap& map, int c0, int c1, int c2, int c3,
                        SharedAddress barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(barrier), "l"(policy)
      : "memory");
}

/// Copies a run of bytes, and counts them on `barrier`. Addresses and size are multiples of 16.
PW_INLINE void tma_copy(SharedAddress target, const void* source, int bytes,
                        SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

/// The same, under an L2 policy.
PW_INLINE void tma_copy(SharedAddress target, const void* source, int bytes, SharedAddress barrier,
                        u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

/// A hint to bring into L2 what `tma_load` would copy.
PW_INLINE void tma_prefetch(const TensorMap& map, int c0, int c1, int c2, int c3, u64 policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(
          &map),
      "r"(c0), "r"(c1), "r"(c2), "r"(c3), "l"(policy));
}

/// The same for `tma_copy`.
PW_INLINE void tma_prefetch(const void* source, int bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source),
               "r"(bytes), "l"(policy));
}

}  // namespace pagewarp::ptx
