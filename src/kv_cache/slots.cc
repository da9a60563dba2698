#include "kv_cache/slots.h"

#include <algorithm>
#include <atomic>

#include "attention/kernels/batch.h"
#include "core/threads.h"

namespace pagewarp::kv_cache {
namespace {

constexpr int kTaskRows = 256;

}  // namespace

u32* check_status(const Checker& check, Device device, const TensorView& status) {
  if (!status.given()) return nullptr;
  status.rank == 0 ? check.tensor("status", status, device, DType::kInt32, {})
                   : check.tensor("status", status, device, DType::kInt32, {{"elements", 1}});
  check.elements("status", status);
  return static_cast<u32*>(status.data);
}

SlotList check_slots(const Checker& check, Device device, const SlotArguments& arguments) {
  const TensorView& slots = arguments.slots;
  check.tensor("slots", slots, device, slots.dtype, {{"tokens", arguments.tokens}});
  check.dtype("slots", slots, {DType::kInt32, DType::kInt64});
  check.elements("slots", slots);
  return {.entries = static_cast<const u8*>(slots.data),
          .stride = arguments.tokens > 1 ? slots.strides[0] * dtype_bytes(slots.dtype) : 0,
          .wide = slots.dtype == DType::kInt64,
          .capacity = static_cast<int>(arguments.capacity),
          .status = check_status(check, device, arguments.status)};
}

void for_each_slot(const SlotList& slots, int tokens, int token_rows,
                   const std::function<void(int token, int slot)>& write) {
  const int task_tokens = ceil_div(kTaskRows, token_rows);
  parallel_for(ceil_div(tokens, task_tokens), [&](std::int64_t task) {
    const int first = static_cast<int>(task) * task_tokens;
    for (int token = first; token < std::min(first + task_tokens, tokens); ++token) {
      const i64 slot = slots.of(token, [](const auto* address) { return *address; });
      if (slot >= slots.capacity) {
        if (slots.status != nullptr) std::atomic_ref(*slots.status) |= attn::kBadPageId;
      } else if (slot >= 0) {
        write(token, static_cast<int>(slot));
      }
    }
  });
}

}  // namespace pagewarp::kv_cache
