// The simulator's model of src/device/ptx/tma.cuh.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "sim/calls.h"

namespace pagewarp::ptx {

inline void prefetch_tensor_map(const TensorMap& map, PW_SITE) {
  sim::prefetch_tensor_map(map, site);
}

inline void tma_load(SharedAddress target, const TensorMap& map, int c0, int c1, int c2, int c3,
                     SharedAddress barrier, PW_SITE) {
  const int coordinates[] = {c0, c1, c2, c3};
  sim::tma_load(target, map, coordinates, 4, barrier, site);
}

inline void tma_load(SharedAddress target, const TensorMap& map, int c0, int c1, int c2, int c3,
                     SharedAddress barrier, u64 /*policy*/, PW_SITE) {
  tma_load(target, map, c0, c1, c2, c3, barrier, site);
}

inline void tma_copy(SharedAddress target, const void* source, int bytes, SharedAddress barrier,
                     PW_SITE) {
  sim::tma_copy(target, source, bytes, barrier, site);
}

inline void tma_copy(SharedAddress target, const void* source, int bytes, SharedAddress barrier,
                     u64 /*policy*/, PW_SITE) {
  sim::tma_copy(target, source, bytes, barrier, site);
}

inline void tma_prefetch(const TensorMap& map, int /*c0*/, int /*c1*/, int /*c2*/, int /*c3*/,
                         u64 /*policy*/, PW_SITE) {
  sim::prefetch_tensor_map(map, site);  // The map bounds the box.
}

inline void tma_prefetch(const void* source, int bytes, u64 /*policy*/, PW_SITE) {
  sim::check_global(sim::Access::kPrefetch, source, bytes, 16, site);
}

}  // namespace pagewarp::ptx
