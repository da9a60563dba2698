#include "instructions/cp_async.h"

#include <cstring>

#include "machine/block.h"

namespace pagewarp::sim {

void copy_async(u32 target, const void* source, int bytes, bool valid, Site site) {
  Block& block = Block::enter("copy_async", site);
  Chunk data{};
  if (valid) {
    block.check_global(Access::kLoad, source, bytes, bytes);
    std::memcpy(&data, source, bytes);
  }
  std::memset(block.shared.at(target, bytes, bytes), kPoison, bytes);
  CopyQueue& queue = block.copy_queues[block.thread().index];
  queue.copies.push_back({data, target, bytes, queue.committed_groups});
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
    block.shared.store(copy->target, &copy->data, copy->bytes, copy->bytes, thread);
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

}  // namespace pagewarp::sim
