// The simulator's model of src/device/ptx/cp_async.cuh.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "sim/calls.h"

namespace pagewarp::ptx {

inline void copy_async(SharedAddress target, const void* source, bool valid, PW_SITE) {
  sim::copy_async(target, source, 16, valid, site);
}

inline void copy_async_half(SharedAddress target, const void* source, bool valid, PW_SITE) {
  sim::copy_async(target, source, 8, valid, site);
}

inline void copy_async_word(SharedAddress target, const void* source, bool valid, PW_SITE) {
  sim::copy_async(target, source, 4, valid, site);
}

inline u64 streaming_policy() { return 0; }
inline u64 normal_policy() { return 0; }

inline void copy_async(SharedAddress target, const void* source, bool valid, u64 /*policy*/,
                       PW_SITE) {
  sim::copy_async(target, source, 16, valid, site);
}

inline void copy_async_word(SharedAddress target, const void* source, bool valid, u64 /*policy*/,
                            PW_SITE) {
  sim::copy_async(target, source, 4, valid, site);
}

inline void commit_copies() { sim::commit_copies(); }

template <int kPending>
inline void wait_copies() {
  sim::wait_copies(kPending);
}

}  // namespace pagewarp::ptx
