// Ordinary loads and stores.
#include "machine/block.h"

namespace pagewarp::sim {

u32 shared_base() {
  const Block& block = Block::current();
  return SharedMemory::kBase +
         (static_cast<u32>(block.index % block.launch.cluster) << SharedMemory::kRankShift);
}

const void* load_shared(u32 address, int bytes, int alignment, Site site) {
  return Block::enter("load_shared", site).shared.at(address, bytes, alignment);
}

void store_shared(u32 address, const void* value, int bytes, int alignment, Site site) {
  Block& block = Block::enter("store_shared", site);
  block.shared.store(address, value, bytes, alignment, block.thread().index);
}

void check_global(Access access, const void* address, int bytes, int alignment, Site site) {
  constexpr std::array kNames{"load_global", "store_global", "global atomic", "prefetch_line"};
  Block::enter(kNames[static_cast<int>(access)], site)
      .check_global(access, address, bytes, alignment);
}

void yield() { Block::current().scheduler.yield(); }

}  // namespace pagewarp::sim
