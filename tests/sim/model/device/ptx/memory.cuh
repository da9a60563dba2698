// The simulator's model of src/device/ptx/memory.cuh.
#pragma once

#include "device/types.h"
#include "sim/calls.h"

namespace pagewarp::ptx {

using SharedAddress = u32;

inline SharedAddress shared_base() { return sim::shared_base(); }

template <class T>
inline T load_shared(SharedAddress address, PW_SITE) {
  return *static_cast<const T*>(sim::load_shared(address, sizeof(T), alignof(T), site));
}

template <class T>
inline void store_shared(SharedAddress address, T value, PW_SITE) {
  sim::store_shared(address, &value, sizeof(T), alignof(T), site);
}

// No other thread runs between two yields, so a load and a store are atomic.

inline int atomic_add_shared(SharedAddress address, int value, PW_SITE) {
  sim::yield();
  const u32 old = load_shared<u32>(address, site);
  store_shared(address, old + static_cast<u32>(value), site);
  return static_cast<int>(old);
}

inline int atomic_min_shared(SharedAddress address, int value, PW_SITE) {
  sim::yield();
  const int old = load_shared<int>(address, site);
  store_shared(address, lesser(old, value), site);
  return old;
}

inline int atomic_max_shared(SharedAddress address, int value, PW_SITE) {
  sim::yield();
  const int old = load_shared<int>(address, site);
  store_shared(address, greater(old, value), site);
  return old;
}

inline void prefetch_line(const void* address, PW_SITE) {
  sim::check_global(sim::Access::kPrefetch, address, 1, 1, site);
}

template <class T>
inline T load_global(const T* address, PW_SITE) {
  sim::check_global(sim::Access::kLoad, address, sizeof(T), alignof(T), site);
  return *address;
}

template <class T>
inline void store_global(T* address, T value, PW_SITE) {
  sim::check_global(sim::Access::kStore, address, sizeof(T), alignof(T), site);
  *address = value;
}

inline void store_streaming(float* address, float value, PW_SITE) {
  store_global(address, value, site);
}

inline Vector<float, 2> load_global_fresh(const Vector<float, 2>* address, PW_SITE) {
  return load_global(address, site);
}

inline Vector<float, 4> load_global_fresh(const Vector<float, 4>* address, PW_SITE) {
  return load_global(address, site);
}

inline void atomic_or_global(u32* address, u32 bits, PW_SITE) {
  sim::check_global(sim::Access::kAtomic, address, sizeof(u32), alignof(u32), site);
  *address |= bits;
}

inline u32 count_arrival(u32* address, u32 last, PW_SITE) {
  sim::yield();
  sim::check_global(sim::Access::kAtomic, address, sizeof(u32), alignof(u32), site);
  const u32 old = *address;
  *address = old >= last ? 0 : old + 1;
  return old;
}

template <class T>
T* settled(T* address) {
  return address;
}

}  // namespace pagewarp::ptx
