// Barriers in shared memory that count arrivals and bytes (sm_90). Each takes 8 aligned bytes.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/types.h"

namespace pagewarp::ptx {

PW_INLINE void mbarrier_init(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/// Makes initialised barriers visible to TMA. A block-wide barrier must follow.
PW_INLINE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

PW_INLINE void mbarrier_arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// The last arrival of the phase of this parity. It also looks at the phase's end, which PTX asks
/// some thread to do before the next arrival, so nobody has to wait for it.
PW_INLINE void mbarrier_complete(SharedAddress barrier, u32 parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "mbarrier.arrive.shared::cta.b64 _, [%0];\n"
      "mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// One arrival that also makes the phase wait for `bytes` more bytes of TMA.
PW_INLINE void mbarrier_arrive_expecting(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// One arrival, made once all the copies that this thread has started with cp.async have landed.
PW_INLINE void mbarrier_arrive_after_copies(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Waits until the phase of this parity has ended. A fresh barrier passes parity 1.
PW_INLINE void mbarrier_wait(SharedAddress barrier, u32 parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "again:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// Lets wgmma and TMA see what this thread has stored, or copied with cp.async, to shared memory.
PW_INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace pagewarp::ptx
