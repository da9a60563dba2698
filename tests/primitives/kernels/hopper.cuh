// The instructions of sm_90a. hopper_test.cc says what each case must give.
#pragma once

#include "device/ptx/cluster.cuh"
#include "device/ptx/cluster_send.cuh"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/tma.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/ptx/wgmma_int8.cuh"
#include "device/ptx/wgmma_sparse.cuh"
#include "kernels/args.h"

namespace pagewarp::test {

PW_INLINE ptx::SharedAddress slot(int index) { return ptx::shared_base() + (4 * index); }
PW_INLINE ptx::SharedAddress barrier(int index) {
  return ptx::shared_base() + kSharedBytes - (8 * (index + 1));
}

PW_INLINE void init_barriers(int first_arrivals, int second_arrivals) {
  if (ptx::thread_index() == 0) {
    ptx::mbarrier_init(barrier(0), first_arrivals);
    ptx::mbarrier_init(barrier(1), second_arrivals);
    ptx::fence_mbarrier_init();
  }
  ptx::sync_block();
}

/// The lower 64 threads hand rows to the upper 64, through a `full` and an `empty` barrier.
PW_INLINE void hand_over(const Args& args) {
  const int thread = ptx::thread_index();
  init_barriers(64, 64);
  for (int row = 0; row < kHandovers; ++row) {
    const int word = (row * kThreads) + thread;
    if (thread < 64) {
      ptx::mbarrier_wait(barrier(1), (row & 1) ^ 1);
      ptx::store_shared(slot(thread), ptx::load_global(args.in + word));
      ptx::mbarrier_arrive(barrier(0));
    } else {
      ptx::mbarrier_wait(barrier(0), row & 1);
      ptx::store_global(args.out + word, ptx::load_shared<u32>(slot(thread - 64)));
      ptx::mbarrier_arrive(barrier(1));
    }
  }
}

/// The same with cp.async. The lower threads never commit or wait for their copies, and they end
/// before the last ones land.
PW_INLINE void hand_over_copies(const Args& args) {
  const int thread = ptx::thread_index();
  init_barriers(64, 64);
  for (int row = 0; row < kHandovers; ++row) {
    const int word = (row * kThreads) + thread;
    if (thread < 64) {
      ptx::mbarrier_wait(barrier(1), (row & 1) ^ 1);
      ptx::copy_async_word(slot(thread), args.in + word, true);
      ptx::mbarrier_arrive_after_copies(barrier(0));
    } else {
      ptx::mbarrier_wait(barrier(0), row & 1);
      ptx::store_global(args.out + word, ptx::load_shared<u32>(slot(thread - 64)));
      ptx::mbarrier_arrive(barrier(1));
    }
  }
}

PW_INLINE void write_shared(const Args& args, int offset) {
  for (int word = ptx::thread_index(); word < args.out_words; word += kThreads) {
    ptx::store_global(args.out + word, ptx::load_shared<u32>(slot(word) + offset));
  }
}

/// Thread t names the 16 bytes at place 5t mod 128.
PW_INLINE void store_fragments(const Args& args) {
  const int thread = ptx::thread_index();
  u32 registers[4];
  for (int i = 0; i < 4; ++i) registers[i] = ptx::load_global(args.in + (i * kThreads) + thread);
  const ptx::SharedAddress row = slot(4 * (thread * 5 % kThreads));
  args.which == Case::kStoreMatrices ? ptx::store_matrices(row, registers)
                                     : ptx::store_matrices_transposed(row, registers);
  ptx::sync_block();
  write_shared(args, 0);
}

/// Copies the input from its fifth word on.
PW_INLINE void load_run(const Args& args) {
  init_barriers(1, 1);
  if (ptx::thread_index() == 0) {
    const int bytes = 4 * args.out_words;
    ptx::tma_prefetch(args.in + 4, bytes, ptx::streaming_policy());
    ptx::mbarrier_arrive_expecting(barrier(0), bytes);
    const ptx::SharedAddress target = slot(0) + args.target_offset;
    args.which == Case::kTmaCopy
        ? ptx::tma_copy(target, args.in + 4, bytes, barrier(0))
        : ptx::tma_copy(target, args.in + 4, bytes, barrier(0), ptx::streaming_policy());
    ptx::mbarrier_complete(barrier(1), 0);
  }
  ptx::mbarrier_wait(barrier(1), 0);
  ptx::mbarrier_wait(barrier(0), 0);
  write_shared(args, args.target_offset);
}

/// Writes out the box as it lies in shared memory.
PW_INLINE void load_box(const Args& args) {
  init_barriers(1, 1);
  if (ptx::thread_index() == 0) {
    const int* at = args.coordinates;
    ptx::prefetch_tensor_map(args.map);
    ptx::tma_prefetch(args.map, at[0], at[1], at[2], at[3], ptx::normal_policy());
    ptx::mbarrier_arrive_expecting(barrier(0), 4 * args.out_words);
    ptx::tma_load(slot(0) + args.target_offset, args.map, at[0], at[1], at[2], at[3], barrier(0));
  }
  ptx::mbarrier_wait(barrier(0), 0);
  write_shared(args, args.target_offset);
}

/// The input is an image of shared memory. A's registers are rows at its start.
PW_INLINE void fill_shared(const Args& args) {
  for (int word = ptx::thread_index(); word < args.in_words; word += kThreads) {
    ptx::store_shared(slot(word), ptx::load_global(args.in + word));
  }
  ptx::fence_async_proxy();
  ptx::sync_block();
}

PW_INLINE u64 placed(u64 descriptor) { return descriptor + (ptx::shared_base() >> 4); }

template <int kCount>
PW_INLINE void write_rows(const Args& args, int first_row, float (&d)[kCount]) {
  ptx::pin_registers(d);
  PW_UNROLL
  for (int i = 0; i < kCount; ++i) {
    ptx::store_global(args.out + ((first_row + i) * kThreads) + ptx::thread_index(),
                      ptx::bits_of(d[i]));
  }
}

PW_INLINE void load_a_registers(u32 (&a)[kWgmmaSteps][4]) {
  PW_UNROLL
  for (int step = 0; step < kWgmmaSteps; ++step) {
    PW_UNROLL
    for (int r = 0; r < 4; ++r)
      a[step][r] = ptx::load_shared<u32>(slot((((4 * step) + r) * kThreads) + ptx::thread_index()));
    ptx::pin_registers(a[step]);
  }
}

/// The first step must overwrite what the accumulator held.
template <Element kType, int kN, bool kRegisters, bool kTransposeB>
PW_INLINE void multiply_as(const Args& args) {
  float d[kN / 2];
  u32 a[kWgmmaSteps][4];
  PW_UNROLL
  for (float& value : d) value = 7;
  load_a_registers(a);
  ptx::pin_registers(d);
  ptx::wgmma_fence();
  PW_UNROLL
  for (int step = 0; step < kWgmmaSteps; ++step) {
    const u64 b = placed(args.b_descriptors[step]);
    if constexpr (kRegisters) {
      ptx::wgmma<kType, kTransposeB>(d, a[step], b, step > 0);
    } else {
      ptx::wgmma<kType, kTransposeB>(d, placed(args.a_descriptors[step]), b, step > 0);
    }
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  write_rows(args, 0, d);
}

template <int kN, bool kRegisters, bool kTransposeB>
PW_INLINE void multiply(const Args& args) {
  fill_shared(args);
  if (args.type == Element::kF16) {
    multiply_as<Element::kF16, kN, kRegisters, kTransposeB>(args);
  } else if (args.type == Element::kBF16) {
    multiply_as<Element::kBF16, kN, kRegisters, kTransposeB>(args);
  } else if constexpr (!kTransposeB) {
    if (args.type == Element::kE4M3) {
      multiply_as<Element::kE4M3, kN, kRegisters, false>(args);
    } else {
      multiply_as<Element::kE5M2, kN, kRegisters, false>(args);
    }
  }
}

/// Steps 0 and 1 are groups of their own, and the first is read while the second may be running.
PW_INLINE void multiply_in_groups(const Args& args) {
  fill_shared(args);
  float d[2][8] = {};
  ptx::pin_registers(d[0]);
  ptx::pin_registers(d[1]);
  ptx::wgmma_fence();
  PW_UNROLL
  for (int step = 0; step < 2; ++step) {
    ptx::wgmma<Element::kBF16, false>(d[step], placed(args.a_descriptors[step]),
                                      placed(args.b_descriptors[step]), true);
    ptx::wgmma_commit();
  }
  ptx::wgmma_wait<1>();
  write_rows(args, 0, d[0]);
  ptx::wgmma_wait<0>();
  write_rows(args, 8, d[1]);
}

template <bool kRegisters>
PW_INLINE void multiply_bytes(const Args& args) {
  fill_shared(args);
  int d[24];
  u32 a[kWgmmaSteps][4];
  load_a_registers(a);
  PW_UNROLL
  for (int& value : d) value = 7;
  ptx::pin_registers(d);
  ptx::wgmma_fence();
  PW_UNROLL
  for (int step = 0; step < kWgmmaSteps; ++step) {
    const u64 b = placed(args.b_descriptors[step]);
    if constexpr (kRegisters) {
      ptx::wgmma_int8(d, a[step], b, step > 0);
    } else {
      ptx::wgmma_int8(d, placed(args.a_descriptors[step]), b, step > 0);
    }
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin_registers(d);
  PW_UNROLL
  for (int i = 0; i < 24; ++i) {
    ptx::store_global(args.out + (i * kThreads) + ptx::thread_index(), static_cast<u32>(d[i]));
  }
}

/// The positions are the last rows of the input. Odd steps of a 16-bit type use selector 1.
template <Element kType, bool kRegisters>
PW_INLINE void multiply_sparse_as(const Args& args) {
  fill_shared(args);
  const int thread = ptx::thread_index();
  float d[24] = {7};
  u32 a[kSparseSteps][4];
  u32 positions[kSparseSteps];
  PW_UNROLL
  for (int step = 0; step < kSparseSteps; ++step) {
    PW_UNROLL
    for (int r = 0; r < 4; ++r)
      a[step][r] = ptx::load_shared<u32>(slot((((4 * step) + r) * kThreads) + thread));
    positions[step] =
        ptx::load_shared<u32>(slot(args.in_words + ((step - kSparseSteps) * kThreads) + thread));
    ptx::pin_registers(a[step]);
  }
  ptx::pin_registers(positions);
  ptx::pin_registers(d);
  ptx::wgmma_fence();
  PW_UNROLL
  for (int step = 0; step < kSparseSteps; ++step) {
    const u64 b = placed(args.b_descriptors[2 * step]);
    if constexpr (!kRegisters) {
      ptx::wgmma_sparse_e4m3(d, placed(args.a_descriptors[step]), b, positions[step], step > 0);
    } else if (step % 2 == 0) {
      ptx::wgmma_sparse<kType, 0>(d, a[step], b, positions[step], step > 0);
    } else {
      ptx::wgmma_sparse<kType, element_bytes(kType) - 1>(d, a[step], b, positions[step], true);
    }
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  write_rows(args, 0, d);
}

PW_INLINE void multiply_sparse(const Args& args) {
  if (args.type == Element::kF16) {
    multiply_sparse_as<Element::kF16, true>(args);
  } else if (args.type == Element::kBF16) {
    multiply_sparse_as<Element::kBF16, true>(args);
  } else {
    multiply_sparse_as<Element::kE4M3, true>(args);
  }
}

PW_KERNEL(hopper_cases, kThreads, 1, Args) {
  ptx::wait_for_previous_kernel();
  // clang-format off
  switch (args.which) {
    case Case::kMbarrier: return hand_over(args);
    case Case::kArriveAfterCopies: return hand_over_copies(args);
    case Case::kStoreTransposed:
    case Case::kStoreMatrices: return store_fragments(args);
    case Case::kTma: return load_box(args);
    case Case::kTmaCopyStreaming:
    case Case::kTmaCopy: return load_run(args);
    case Case::kWgmmaShared: return multiply<48, false, false>(args);
    case Case::kWgmmaTransposed: return multiply<128, false, true>(args);
    case Case::kWgmmaRegisters: return multiply<128, true, true>(args);
    case Case::kWgmmaWidest: return multiply<256, true, false>(args);
    case Case::kWgmmaGroups: return multiply_in_groups(args);
    case Case::kWgmmaInt8: return multiply_bytes<false>(args);
    case Case::kWgmmaInt8Registers: return multiply_bytes<true>(args);
    case Case::kWgmmaSparse: return multiply_sparse(args);
    case Case::kWgmmaSparseShared: return multiply_sparse_as<Element::kE4M3, false>(args);
    default: return;
  }
  // clang-format on
}

/// The three warpgroups start with 168 registers each, and use all 504 afterwards.
PW_KERNEL(move_registers, kRegisterThreads, 1, Args) {
  ptx::wait_for_previous_kernel();
  const int thread = ptx::thread_index();
  const u32 value = ptx::load_global(args.in + thread);
  if (ptx::shuffle(thread, 0) < 128) {
    ptx::shrink_registers<24>();
    ptx::store_global(args.out + thread, value + 24);
  } else {
    ptx::grow_registers<240>();
    ptx::store_global(args.out + thread, value + 240);
  }
}

/// Each thread sends four words and then one to the same thread of the cluster's other block.
PW_KERNEL(send_words, kThreads, 1, Args) {
  const int thread = ptx::thread_index();
  const int block = ptx::block_index();
  init_barriers(1, 1);
  ptx::meet_cluster();
  ptx::wait_for_previous_kernel();
  const u32 first = 5 * ((block * kThreads) + thread);
  const int other = (block & 1) ^ 1;
  ptx::send_to(other, slot(4 * thread), Vector<u32, 4>{{first, first + 1, first + 2, first + 3}},
               barrier(0));
  ptx::send_to(other, slot((4 * kThreads) + thread), first + 4, barrier(0));
  if (thread == 0) ptx::mbarrier_arrive_expecting(barrier(0), 4 * 5 * kThreads);
  ptx::mbarrier_wait(barrier(0), 0);
  for (int i = 0; i < 5; ++i) {
    const int word = i < 4 ? (4 * thread) + i : (4 * kThreads) + thread;
    ptx::store_global(args.out + first + i, ptx::load_shared<u32>(slot(word)));
  }
}

/// In each round both blocks of a cluster send a box of 8 rows to both, and write out what they
/// got.
PW_KERNEL(share_boxes, kThreads, 1, Args) {
  const int thread = ptx::thread_index();
  const int block = ptx::block_index();
  init_barriers(1, 2 * kThreads);
  ptx::sync_cluster();
  ptx::wait_for_previous_kernel();
  for (int round = 0; round < kHandovers; ++round) {
    if (thread == 0) {
      ptx::mbarrier_wait(barrier(1), (round & 1) ^ 1);
      ptx::mbarrier_arrive_expecting(barrier(0), 4 * kSharedBoxWords);
      ptx::tma_load_multicast(slot(block % 2 * kSharedBoxWords / 2), args.map, 0, 8 * block, round,
                              0, barrier(0), 3);
    }
    ptx::mbarrier_wait(barrier(0), round & 1);
    u32* out = args.out + (((block * kHandovers) + round) * kSharedBoxWords);
    for (int word = thread; word < kSharedBoxWords; word += kThreads) {
      ptx::store_global(out + word, ptx::load_shared<u32>(slot(word)));
    }
    for (int rank = 0; rank < 2; ++rank) ptx::mbarrier_arrive_in(rank, barrier(1));
  }
  ptx::sync_cluster();
}

}  // namespace pagewarp::test
