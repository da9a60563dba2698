// The simulator's model of src/device/ptx/thread.cuh.
#pragma once

#include "device/types.h"
#include "sim/calls.h"

// The second macro lets `name` be a macro itself.
#define PW_KERNEL(name, threads, blocks_per_sm, Args) \
  PW_SIM_KERNEL(name, threads, blocks_per_sm, Args)
#define PW_SIM_KERNEL(name, threads, blocks_per_sm, Args)                                   \
  static void name##_body(const Args& args);                                                \
  extern "C" __attribute__((visibility("default")))                                         \
  const ::pagewarp::sim::KernelEntry pagewarp_kernel_##name{                                \
      [](const void* args) { name##_body(*static_cast<const Args*>(args)); }, sizeof(Args), \
      threads, blocks_per_sm, PW_FEATURE_ARCH};                                             \
  static void name##_body(const Args& args)

namespace pagewarp::sim {

template <class T>
inline T shuffle_number(Shuffle mode, T value, int operand, Site site) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = shuffle(mode, bits, operand, site);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}

}  // namespace pagewarp::sim

namespace pagewarp::ptx {

inline int thread_index() { return sim::thread_index(); }
inline int block_index() { return sim::block_index(); }
inline int block_count() { return sim::block_count(); }

inline void sync_warp(PW_SITE) { sim::sync_warp(site); }
inline bool any_lane(bool value, PW_SITE) { return sim::ballot(value, site) != 0; }

inline int first_lane(bool value, PW_SITE) {
  return __builtin_ffs(static_cast<int>(sim::ballot(value, site))) - 1;
}

inline u32 lanes_where(bool value, PW_SITE) { return sim::ballot(value, site); }

inline int sum_of_lanes(int value, PW_SITE) { return sim::reduce_lanes(value, site).sum; }
inline int min_of_lanes(int value, PW_SITE) { return sim::reduce_lanes(value, site).min; }
inline int max_of_lanes(int value, PW_SITE) { return sim::reduce_lanes(value, site).max; }

template <class T>
inline T shuffle(T value, int lane, PW_SITE) {
  return sim::shuffle_number(sim::Shuffle::kIndex, value, lane, site);
}

template <class T>
inline T shuffle_xor(T value, int mask, PW_SITE) {
  return sim::shuffle_number(sim::Shuffle::kXor, value, mask, site);
}

template <class T>
inline T shuffle_up(T value, int distance, PW_SITE) {
  return sim::shuffle_number(sim::Shuffle::kUp, value, distance, site);
}

inline void sync_block(PW_SITE) { sim::sync_block(site); }
inline void sync_named(int id, int threads, PW_SITE) { sim::sync_named(id, threads, site); }
inline bool all_at_barrier(int id, int threads, bool value, PW_SITE) {
  return sim::all_at_barrier(id, threads, value, site);
}
inline void arrive_named(int id, int threads, PW_SITE) { sim::arrive_named(id, threads, site); }

inline void wait_for_previous_kernel() {
  if (PW_FEATURE_ARCH >= 90) sim::wait_for_previous_kernel();
}

inline void let_next_kernel_start() {
  if (PW_FEATURE_ARCH >= 90) sim::let_next_kernel_start();
}

template <int kRegisters>
inline void shrink_registers(PW_SITE) {
  sim::shrink_registers(kRegisters, site);
}

template <int kRegisters>
inline void grow_registers(PW_SITE) {
  sim::grow_registers(kRegisters, site);
}

}  // namespace pagewarp::ptx
