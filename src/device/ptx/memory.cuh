// Loads, stores and atomics. Kernels touch memory only through these, so that a model can bound
// every access. T is a plain type, and each address is a multiple of alignof(T).
#pragma once

#include "device/types.h"

namespace pagewarp::ptx {

/// A byte address in the block's shared memory.
using SharedAddress = u32;

/// The start of dynamic shared memory: a multiple of 1024, as swizzled tiles need.
PW_INLINE SharedAddress shared_base() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return static_cast<SharedAddress>(__cvta_generic_to_shared(dynamic_shared));
}

template <class T>
PW_INLINE T load_shared(SharedAddress address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

template <class T>
PW_INLINE void store_shared(SharedAddress address, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

// Atomics on an int in shared memory. Each returns the old value.

PW_INLINE int atomic_add_shared(SharedAddress address, int value) {
  return atomicAdd(static_cast<int*>(__cvta_shared_to_generic(address)), value);
}

PW_INLINE int atomic_min_shared(SharedAddress address, int value) {
  return atomicMin(static_cast<int*>(__cvta_shared_to_generic(address)), value);
}

PW_INLINE int atomic_max_shared(SharedAddress address, int value) {
  return atomicMax(static_cast<int*>(__cvta_shared_to_generic(address)), value);
}

/// Hides how an address was computed, so that constants added to it become immediate offsets.
template <class T>
PW_INLINE T* settled(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

/// A hint to bring the 128-byte line of a valid address into L2.
PW_INLINE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <class T>
PW_INLINE T load_global(const T* address) {
  __builtin_assume(__isGlobal(address));
  return *address;
}

template <class T>
PW_INLINE void store_global(T* address, T value) {
  __builtin_assume(__isGlobal(address));
  *address = value;
}

/// A store whose line is among the first to leave L2.
PW_INLINE void store_streaming(float* address, float value) {
  asm volatile("st.global.cs.f32 [%0], %1;" ::"l"(address), "f"(value) : "memory");
}

// Loads that skip the L1 cache, for what another block of the same launch wrote.

PW_INLINE Vector<float, 2> load_global_fresh(const Vector<float, 2>* address) {
  Vector<float, 2> value;
  asm volatile("ld.global.cg.v2.f32 {%0, %1}, [%2];"
               : "=f"(value.at[0]), "=f"(value.at[1])
               : "l"(address)
               : "memory");
  return value;
}

PW_INLINE Vector<float, 4> load_global_fresh(const Vector<float, 4>* address) {
  Vector<float, 4> value;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.at[0]), "=f"(value.at[1]), "=f"(value.at[2]), "=f"(value.at[3])
               : "l"(address)
               : "memory");
  return value;
}

PW_INLINE void atomic_or_global(u32* address, u32 bits) {
  asm volatile("red.relaxed.gpu.global.or.b32 [%0], %1;" ::"l"(address), "r"(bits) : "memory");
}

/// Adds 1, or goes back to 0 from `last`, and returns the old value. It releases the writes that
/// this thread has made or synchronised with, and acquires those of earlier callers.
PW_INLINE u32 count_arrival(u32* address, u32 last) {
  u32 old;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(address), "r"(last)
               : "memory");
  return old;
}

}  // namespace pagewarp::ptx
