#include "instructions/cp_async.h"

#include <cstring>

#include "machine/block.h"

namespace pagewarp::sim {

namespace {

constexpr int kHalfBytes = kChunkBytes / 2;

// With a constant size, the copies and comparisons need no call to the C library.
template <int kBytes>
void start_copy(Block& block, u32 target, const void* source, bool valid) {
  Chunk data{};
  if (valid) {
    block.check_global(Access::kLoad, source, kBytes, kBytes);
    std::memcpy(&data, source, kBytes);
  }
  std::memset(block.shared.at(target, kBytes, kBytes), kPoison, kBytes);
  CopyQueue& queue = block.copy_queues[block.thread().index];
  queue.copies.push_back({data, target, kBytes, queue.committed_groups});
}

}  // namespace

void copy_async(u32 target, const void* source, int bytes, bool valid, Site site) {
  Block& block = Block::enter("copy_async", site);
  if (bytes == kChunkBytes) {
    start_copy<kChunkBytes>(block, target, source, valid);
  } else {
    start_copy<kHalfBytes>(block, target, source, valid);
  }
}

void commit_copies() {
  Block& block = Block::current();
  ++block.copy_queues[block.thread().index].committed_groups;
}

[[gnu::flatten]] void wait_copies(int pending_groups) {
  Block& block = Block::current();
  const int thread = block.thread().index;
  CopyQueue& queue = block.copy_queues[thread];
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group < queue.committed_groups - pending_groups;
       ++copy) {
    if (copy->bytes == kChunkBytes) {
      block.shared.store(copy->target, &copy->data, kChunkBytes, kChunkBytes, thread);
    } else {
      block.shared.store(copy->target, &copy->data, kHalfBytes, kHalfBytes, thread);
    }
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

}  // namespace pagewarp::sim
