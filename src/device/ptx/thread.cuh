// A thread's place in its grid, and the ways in which threads meet.
#pragma once

#include "device/types.h"

/// Declares a kernel: `PW_KERNEL(name, threads, blocks_per_sm, Args) { ... args ... }`.
#define PW_KERNEL(name, threads, blocks_per_sm, Args)                  \
  extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm) \
      name(const __grid_constant__ Args args)

namespace pagewarp::ptx {

PW_INLINE int thread_index() { return static_cast<int>(threadIdx.x); }
PW_INLINE int block_index() { return static_cast<int>(blockIdx.x); }
PW_INLINE int block_count() { return static_cast<int>(gridDim.x); }

// Warp-wide operations. All 32 lanes must call them together.

PW_INLINE void sync_warp() { __syncwarp(); }
PW_INLINE bool any_lane(bool value) { return __any_sync(~0U, value) != 0; }

/// The lowest lane in which `value` is true, or -1.
PW_INLINE int first_lane(bool value) {
  return __ffs(static_cast<int>(__ballot_sync(~0U, value))) - 1;
}

/// Bit i is the `value` of lane i.
PW_INLINE u32 lanes_where(bool value) { return __ballot_sync(~0U, value); }

PW_INLINE int sum_of_lanes(int value) { return __reduce_add_sync(~0U, value); }
PW_INLINE int min_of_lanes(int value) { return __reduce_min_sync(~0U, value); }
PW_INLINE int max_of_lanes(int value) { return __reduce_max_sync(~0U, value); }

/// The value of lane `lane`. T is a 4-byte or 8-byte number.
template <class T>
PW_INLINE T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}

/// The value of the lane whose index is this one's xor `mask`.
template <class T>
PW_INLINE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

/// The value of the lane `distance` below; lanes that have none keep their own.
template <class T>
PW_INLINE T shuffle_up(T value, int distance) {
  return __shfl_up_sync(~0U, value, distance);
}

// Block-wide barriers. Whole warps take part.

PW_INLINE void sync_block() { __syncthreads(); }

/// Waits until `threads` threads have arrived at, or wait on, barrier `id` (1 to 15).
PW_INLINE void sync_named(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// As `sync_named`, and returns whether `value` is true in all of those threads.
PW_INLINE bool all_at_barrier(int id, int threads, bool value) {
  u32 all;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %3, 0;\nbar.red.and.pred p, %1, %2, p;\n"
      "selp.u32 %0, 1, 0, p;\n}"
      : "=r"(all)
      : "r"(id), "r"(threads), "r"(u32{value})
      : "memory");
  return all != 0;
}

PW_INLINE void arrive_named(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Programmatic dependent launch. Before sm_90 kernels do not overlap, and these do nothing.

/// Returns once the previous kernel of the stream has ended and its writes are visible.
PW_INLINE void wait_for_previous_kernel() {
#if PW_FEATURE_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel may start once every block has called this or ended.
PW_INLINE void let_next_kernel_start() {
#if PW_FEATURE_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Moving registers between warpgroups (sm_90a). A whole warpgroup calls these.

template <int kRegisters>
PW_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
PW_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace pagewarp::ptx
