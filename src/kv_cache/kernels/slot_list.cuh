// Bounds a slot on the GPU.
#pragma once

#include "attention/kernels/batch.h"
#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "kv_cache/kernels/slot_list.h"

namespace pagewarp::kv_cache {

/// Whether a slot is inside the cache. One past it sets the status, if this thread `reports`.
PW_INLINE bool admit(const SlotList& slots, i64 slot, bool reports) {
  if (slot >= slots.capacity && reports && slots.status != nullptr) {
    ptx::atomic_or_global(slots.status, attn::kBadPageId);
  }
  return slot >= 0 && slot < slots.capacity;
}

}  // namespace pagewarp::kv_cache
