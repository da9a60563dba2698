// The slots of every cache writer, on the host.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>

#include "core/checks.h"
#include "kv_cache/kernels/slot_list.h"
#include "pagewarp/tensor.h"

namespace pagewarp::kv_cache {

constexpr int kMaxSlots = std::numeric_limits<int>::max();

struct SlotArguments {
  const TensorView& slots;
  const TensorView& status;
  std::int64_t tokens;
  std::int64_t capacity;  ///< At most kMaxSlots.
};

SlotList check_slots(const Checker& check, Device device, const SlotArguments& arguments);

/// For slots in CPU memory: calls `write(token, slot)` in parallel for those inside the cache, and
/// sets the status for any past it. A token stands for `token_rows` rows of work.
void for_each_slot(const SlotList& slots, int tokens, int token_rows,
                   const std::function<void(int token, int slot)>& write);

}  // namespace pagewarp::kv_cache
