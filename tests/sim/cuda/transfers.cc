// The driver's entry points for memory. Every call has finished when it returns.
#include <cstring>

#include "cuda/export.h"
#include "cuda/state.h"
#include "machine/fault.h"

namespace pagewarp::sim {
namespace {

void* pointer_to(cu::Address address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

cu::Result transfer(cu::Address address, std::size_t bytes,
                    const std::function<void(void*)>& move) {
  return driver_call(kInvalidValue, [&](DriverState& state) {
    current_device();
    if (bytes == 0) return;
    state.memory.find(pointer_to(address), bytes);
    move(pointer_to(address));
  });
}

}  // namespace

PAGEWARP_SIM_EXPORT cu::Result cuMemAlloc_v2(cu::Address* address, std::size_t bytes) {
  if (context_stack().empty()) return kInvalidContext;
  if (bytes == 0) return kInvalidValue;
  return driver_call(kOutOfMemory, [&](DriverState& state) {
    *address = reinterpret_cast<std::uintptr_t>(state.memory.allocate(bytes, current_device()));
    if (*address == 0) fail("the host has no room for ", bytes, " bytes");
  });
}

PAGEWARP_SIM_EXPORT cu::Result cuMemFree_v2(cu::Address address) {
  return driver_call(kInvalidValue,
                     [&](DriverState& state) { state.memory.release(pointer_to(address)); });
}

PAGEWARP_SIM_EXPORT cu::Result cuMemcpyHtoD_v2(cu::Address target, const void* source,
                                               std::size_t bytes) {
  return transfer(target, bytes, [&](void* memory) { std::memcpy(memory, source, bytes); });
}

PAGEWARP_SIM_EXPORT cu::Result cuMemcpyDtoHAsync_v2(void* target, cu::Address source,
                                                    std::size_t bytes, cu::Handle /*stream*/) {
  return transfer(source, bytes, [&](void* memory) { std::memcpy(target, memory, bytes); });
}

PAGEWARP_SIM_EXPORT cu::Result cuMemsetD8Async(cu::Address target, unsigned char value,
                                               std::size_t bytes, cu::Handle /*stream*/) {
  return transfer(target, bytes, [&](void* memory) { std::memset(memory, value, bytes); });
}

PAGEWARP_SIM_EXPORT cu::Result cuStreamSynchronize(cu::Handle /*stream*/) {
  return context_stack().empty() ? kInvalidContext : cu::kSuccess;
}

}  // namespace pagewarp::sim
