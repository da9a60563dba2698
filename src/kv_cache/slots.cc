#include "kv_cache/slots.h"

#include "attention/kernels/batch.h"
#include "core/host_memory.h"
#include "core/threads.h"

namespace pagewarp::kv_cache {
namespace {

constexpr int kTaskRows = 256;

}  // namespace

SlotList check_slots(const Checker& check, Device device, const SlotArguments& arguments) {
  const TensorView& slots = arguments.slots;
  check.tensor("slots", slots, device, {DType::kInt32, DType::kInt64},
               {{"tokens", arguments.tokens}});
  check.elements("slots", slots);
  return {.entries = static_cast<const u8*>(slots.data),
          .stride = stride_bytes(slots, 0),
          .wide = slots.dtype == DType::kInt64,
          .capacity = static_cast<int>(arguments.capacity),
          .status = check.status(arguments.status, device)};
}

void for_each_slot(const SlotList& slots, int tokens, int token_rows,
                   const std::function<void(int token, int slot)>& write) {
  parallel_runs(tokens, ceil_div(kTaskRows, token_rows), [&](int first, int end) {
    for (int token = first; token < end; ++token) {
      const i64 slot = slots.of(token, kLoad);
      if (slot >= slots.capacity) {
        report(slots.status, attn::kBadPageId);
      } else if (slot >= 0) {
        write(token, static_cast<int>(slot));
      }
    }
  });
}

}  // namespace pagewarp::kv_cache
