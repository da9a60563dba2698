#include "instructions/cp_async.h"

#include <algorithm>
#include <cstring>

#include "machine/block.h"

namespace pagewarp::sim {

namespace {

constexpr int kHalfBytes = kChunkBytes / 2;
constexpr int kWordBytes = 4;
constexpr int kTurnsPerEagerArrivals = 8;  // On average.

// With a constant size, the copies and comparisons need no call to the C library.
template <int kBytes>
void start_copy(Block& block, u32 target, const void* source, bool valid) {
  Chunk data{};
  if (valid) {
    block.check_global(Access::kLoad, source, kBytes, kBytes);
    std::memcpy(&data, source, kBytes);
  }
  std::memset(block.shared.at(target, kBytes, kBytes), kPoison, kBytes);
  CopyQueue& queue = block.copies.queues[block.thread().index];
  queue.copies.push_back({data, target, kBytes, queue.committed_groups});
}

[[gnu::flatten]] void land_oldest(Block& block, int thread, int count) {
  CopyQueue& queue = block.copies.queues[thread];
  for (int i = 0; i < count; ++i) {
    const CopyQueue::Copy& copy = queue.copies[i];
    if (copy.bytes == kChunkBytes) {
      block.shared.store(copy.target, &copy.data, kChunkBytes, kChunkBytes, thread);
    } else {
      block.shared.store(copy.target, &copy.data, copy.bytes, copy.bytes, thread);
    }
  }
  queue.copies.erase(queue.copies.begin(), queue.copies.begin() + count);
  queue.landed += count;
}

void make_arrival(Block& block, const CopyUnit::Arrival& arrival) {
  const int landed = block.copies.queues[arrival.thread].landed;
  land_oldest(block, arrival.thread, greater(arrival.copies - landed, 0));
  try {
    complete_arrival(block, arrival.barrier_index);
  } catch (const Fault& fault) {
    fail("thread ", arrival.thread, ", mbarrier_arrive_after_copies at ", arrival.site, ": ",
         fault.what());
  }
}

}  // namespace

bool CopyUnit::advance(Block& block, bool stuck) {
  if (arrivals.empty()) return false;
  if (!stuck && !(block.eager && block.random.one_in(kTurnsPerEagerArrivals))) return false;
  const std::size_t first = block.random.below(static_cast<int>(arrivals.size()));
  for (std::size_t step = 0; step < arrivals.size(); ++step) {
    const Arrival chosen = arrivals[(first + step) % arrivals.size()];
    if (stuck && block.mbarriers[chosen.barrier_index].waiters == WaitList{}) continue;
    // Its warp's arrivals up to this one are made with it, in their order.
    const auto end = arrivals.begin() + static_cast<int>((first + step) % arrivals.size()) + 1;
    const auto made = std::stable_partition(arrivals.begin(), end, [&](const Arrival& arrival) {
      return arrival.thread / kLanes != chosen.thread / kLanes;
    });
    std::for_each(made, end, [&](const Arrival& arrival) { make_arrival(block, arrival); });
    arrivals.erase(made, end);
    return true;
  }
  return false;
}

void CopyUnit::check_none_pending() const {
  for (const Arrival& arrival : arrivals) {
    if (arrival.copies <= queues[arrival.thread].landed) continue;
    fail("thread ", arrival.thread, ", mbarrier_arrive_after_copies at ", arrival.site,
         ": the block ended with this arrival pending");
  }
}

void copy_async(u32 target, const void* source, int bytes, bool valid, Site site) {
  Block& block = Block::enter("copy_async", site);
  if (bytes == kChunkBytes) {
    start_copy<kChunkBytes>(block, target, source, valid);
  } else if (bytes == kHalfBytes) {
    start_copy<kHalfBytes>(block, target, source, valid);
  } else {
    start_copy<kWordBytes>(block, target, source, valid);
  }
}

void commit_copies() {
  Block& block = Block::current();
  ++block.copies.queues[block.thread().index].committed_groups;
}

void wait_copies(int pending_groups) {
  Block& block = Block::current();
  const int thread = block.thread().index;
  const CopyQueue& queue = block.copies.queues[thread];
  const auto covered = std::ranges::count_if(queue.copies, [&](const CopyQueue::Copy& copy) {
    return copy.group < queue.committed_groups - pending_groups;
  });
  land_oldest(block, thread, static_cast<int>(covered));
}

void mbarrier_arrive_after_copies(u32 barrier, Site site) {
  Block& block = Block::enter("mbarrier_arrive_after_copies", site, Needs::kSm90OrLater);
  const int thread = block.thread().index;
  const CopyQueue& queue = block.copies.queues[thread];
  const int started = queue.landed + static_cast<int>(queue.copies.size());
  const int index = find_mbarrier(block, barrier);
  block.shared.send_fence(block.mbarriers[index].fence, thread);
  block.copies.arrivals.push_back({thread, started, index, site});
  block.scheduler.yield();
}

}  // namespace pagewarp::sim
