// Stores to the shared memory of a block of the cluster.
#include <cstring>

#include "instructions/mbarrier.h"
#include "machine/cluster.h"

namespace pagewarp::sim {

void send_to(int rank, u32 target, const void* value, int bytes, u32 barrier, Site site) {
  Block& block = Block::enter("send_to", site, Needs::kSm90OrLater);
  Block& receiver = block.cluster.live_block(rank);
  std::memcpy(receiver.shared.at(target, bytes, bytes), value, bytes);
  complete_bytes(receiver, find_mbarrier(receiver, barrier), bytes);
  block.scheduler.yield();
}

}  // namespace pagewarp::sim
