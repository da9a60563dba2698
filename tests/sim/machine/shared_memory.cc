#include "machine/shared_memory.h"

#include <cstring>

#include "machine/fault.h"

namespace pagewarp::sim {
namespace {

u32 chunk_of(u32 address) {
  return static_cast<u32>(SharedMemory::offset_of(address)) / kChunkBytes;
}

}  // namespace

SharedMemory::SharedMemory(int bytes, int threads)
    : bytes_(bytes),
      chunks_(bytes / kChunkBytes + 1),
      last_store_(chunks_.size()),
      fenced_at_(threads),
      received_(threads) {
  std::memset(chunks_.data(), kPoison, chunks_.size() * sizeof(Chunk));
}

u8* SharedMemory::at(u32 address, int bytes, int alignment) {
  const i64 offset = offset_of(address);
  if (offset < 0 || offset + bytes > bytes_) {
    fail("shared access out of bounds: ", bytes, " bytes at offset ", offset,
         ", and the block has ", bytes_);
  }
  if ((address & (alignment - 1)) != 0) {
    fail("misaligned shared access: offset ", offset, " is not a multiple of ", alignment);
  }
  return reinterpret_cast<u8*>(chunks_.data()) + offset;
}

void SharedMemory::store(u32 address, const void* value, int bytes, int alignment, int thread) {
  u8* target = at(address, bytes, alignment);
  if (std::memcmp(target, value, bytes) == 0) return;  // No reader can tell, fenced or not.
  std::memcpy(target, value, bytes);
  for (u32 chunk = chunk_of(address); chunk <= chunk_of(address + bytes - 1); ++chunk) {
    last_store_[chunk] = {thread, clock_};
  }
}

void SharedMemory::store_async(u32 address, const Chunk& value) {
  std::memcpy(at(address, kChunkBytes, kChunkBytes), &value, kChunkBytes);
  last_store_[chunk_of(address)] = {};
}

Chunk SharedMemory::load_async(u32 address, int thread) {
  at(address, kChunkBytes, kChunkBytes);
  const GenericStore store = last_store_[chunk_of(address)];
  if (store.thread >= 0 && greater(fenced_at_[store.thread], latest_fence(thread)) <= store.time) {
    fail("it reads shared offset ", address - kBase, ", which thread ", store.thread,
         " wrote with no fence_async_proxy since");
  }
  return chunks_[chunk_of(address)];
}

}  // namespace pagewarp::sim
