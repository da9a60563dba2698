#include "instructions/cp_async.h"

#include <cstring>

#include "machine/block.h"

namespace pagewarp::sim {

void copy_async(u32 target, const void* source, bool valid, Site site) {
  Block& block = Block::enter("copy_async", site);
  Chunk data{};
  if (valid) {
    block.check_global(Access::kLoad, source, kChunkBytes, kChunkBytes);
    std::memcpy(&data, source, kChunkBytes);
  }
  std::memset(block.shared.at(target, kChunkBytes, kChunkBytes), kPoison, kChunkBytes);
  CopyQueue& queue = block.copy_queues[block.thread().index];
  queue.copies.push_back({data, target, queue.committed_groups});
}

void commit_copies() {
  Block& block = Block::current();
  ++block.copy_queues[block.thread().index].committed_groups;
}

void wait_copies(int pending_groups) {
  Block& block = Block::current();
  const int thread = block.thread().index;
  CopyQueue& queue = block.copy_queues[thread];
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group < queue.committed_groups - pending_groups;
       ++copy) {
    block.shared.store(copy->target, &copy->data, kChunkBytes, kChunkBytes, thread);
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

}  // namespace pagewarp::sim
