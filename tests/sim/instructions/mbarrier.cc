#include "instructions/mbarrier.h"

#include <cstring>

#include "machine/cluster.h"

namespace pagewarp::sim {
namespace {

constexpr int kMaxCount = (1 << 20) - 1;
constexpr u32 kTag = 0xFFBA77E7;

struct Handle {
  int index;
  u32 tag;
};

void end_phase_if_complete(Block& block, Mbarrier& barrier) {
  if (barrier.pending_arrivals != 0 || barrier.pending_bytes != 0) return;
  ++barrier.phase;
  barrier.pending_arrivals = barrier.arrivals;
  block.scheduler.wake(barrier.waiters);
}

std::string describe(const Mbarrier& barrier) {
  return text("phase ", barrier.phase, " of the mbarrier at shared offset ", barrier.offset,
              ", which lacks ", barrier.pending_arrivals, " of ", barrier.arrivals,
              " arrivals and ", barrier.pending_bytes, " bytes");
}

}  // namespace

int find_mbarrier(Block& block, u32 address) {
  Handle handle{};
  std::memcpy(&handle, block.shared.at(address, sizeof(Handle), sizeof(Handle)), sizeof(Handle));
  const i64 offset = SharedMemory::offset_of(address);
  if (handle.tag != kTag || static_cast<u32>(handle.index) >= block.mbarriers.size() ||
      block.mbarriers[handle.index].offset != offset) {
    fail("the mbarrier at shared offset ", offset, " is not initialised, or was overwritten");
  }
  return handle.index;
}

void complete_arrival(Block& block, int barrier_index) {
  Mbarrier& barrier = block.mbarriers[barrier_index];
  if (barrier.pending_arrivals == 0) fail("one arrival too many in ", describe(barrier));
  if (barrier.seen_phase != barrier.phase)
    fail("an arrival in ", describe(barrier), ", before any wait has seen the last phase end");
  --barrier.pending_arrivals;
  end_phase_if_complete(block, barrier);
}

void complete_bytes(Block& block, int barrier_index, int bytes) {
  Mbarrier& barrier = block.mbarriers[barrier_index];
  barrier.pending_bytes -= bytes;
  end_phase_if_complete(block, barrier);
}

void mbarrier_init(u32 barrier, int arrivals, Site site) {
  Block& block = Block::enter("mbarrier_init", site, Needs::kSm90OrLater);
  if (arrivals < 1 || arrivals > kMaxCount)
    fail("the count is ", arrivals, "; it must be 1 to ", kMaxCount);
  const Handle handle{static_cast<int>(block.mbarriers.size()), kTag};
  std::memcpy(block.shared.at(barrier, sizeof(Handle), sizeof(Handle)), &handle, sizeof(Handle));
  block.mbarriers.push_back({.offset = SharedMemory::offset_of(barrier),
                             .arrivals = arrivals,
                             .pending_arrivals = arrivals});
}

void fence_mbarrier_init(Site site) {
  Block::enter("fence_mbarrier_init", site, Needs::kSm90OrLater);
}

void mbarrier_arrive(u32 barrier, int expected_bytes, Site site) {
  Block& block = Block::enter("mbarrier_arrive", site, Needs::kSm90OrLater);
  const int index = find_mbarrier(block, barrier);
  Mbarrier& state = block.mbarriers[index];
  if (expected_bytes < 0 || expected_bytes > kMaxCount - state.pending_bytes) {
    fail("it expects ", expected_bytes, " bytes; a phase can expect 0 to ", kMaxCount);
  }
  block.shared.send_fence(state.fence, block.thread().index);
  state.pending_bytes += expected_bytes;
  complete_arrival(block, index);
  block.scheduler.yield();
}

void mbarrier_arrive_in(int rank, u32 barrier, Site site) {
  Block& block = Block::enter("mbarrier_arrive_in", site, Needs::kSm90OrLater);
  Block& target = block.cluster.live_block(rank);
  const int index = find_mbarrier(target, barrier);
  if (&target == &block)
    block.shared.send_fence(block.mbarriers[index].fence, block.thread().index);
  complete_arrival(target, index);
  block.scheduler.yield();
}

void mbarrier_wait(u32 barrier, u32 parity, Site site) {
  Block& block = Block::enter("mbarrier_wait", site, Needs::kSm90OrLater);
  if (parity > 1) fail("the parity is ", parity, "; it must be 0 or 1");
  const int index = find_mbarrier(block, barrier);
  // As on hardware, a thread that looks only after two phases have ended goes on waiting.
  while (block.mbarriers[index].phase % 2 == parity) {
    block.scheduler.sleep(block.mbarriers[index].waiters,
                          [&block, index] { return describe(block.mbarriers[index]); });
  }
  block.mbarriers[index].seen_phase = block.mbarriers[index].phase;
  block.shared.receive_fence(block.mbarriers[index].fence, block.thread().index);
}

void fence_async_proxy(Site site) {
  Block& block = Block::enter("fence_async_proxy", site, Needs::kSm90OrLater);
  block.shared.fence_async_proxy(block.thread().index);
}

}  // namespace pagewarp::sim
