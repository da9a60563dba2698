#include "machine/cluster.h"

#include <algorithm>

namespace pagewarp::sim {
namespace {

constexpr int kFavourOctaves = 10;

}  // namespace

Cluster::Cluster(const Launch& launch, int index, GlobalMemory& memory, const InFlight& earlier,
                 Random& random)
    : random_(random) {
  for (int rank = 0; rank < launch.cluster; ++rank) {
    blocks_.emplace_back(launch, *this, (index * launch.cluster) + rank, memory, earlier, random);
  }
}

template <class Action>
bool Cluster::in_any_block(const Action& action) {
  for (std::size_t step = 0; step < blocks_.size(); ++step) {
    Block& block = blocks_[(favoured_ + step) % blocks_.size()];
    try {
      if (!block.has_ended() && action(block)) return true;
    } catch (const Fault& fault) {
      fail("block ", block.index, ": ", fault.what());
    }
  }
  return false;
}

void Cluster::run() {
  const int size = static_cast<int>(blocks_.size());
  while (!std::ranges::all_of(blocks_, &Block::has_ended)) {
    if (size > 1 && random_.one_in(turns_per_favour_)) {
      favoured_ = random_.below(size);
      turns_per_favour_ = 1 << random_.below(kFavourOctaves);
    }
    const bool moved =
        in_any_block([](Block& block) { return block.take_turn(); }) ||
        in_any_block([](Block& block) { return block.scheduler.wake_lingering_warp(); }) ||
        release_if_complete() || in_any_block([](Block& block) { return block.advance(true); });
    if (!moved) report_deadlock();
  }
}

Block& Cluster::live_block(int rank) {
  if (rank < 0 || rank >= std::ssize(blocks_)) {
    fail("there is no rank ", rank, " in a cluster of ", blocks_.size());
  }
  if (blocks_[rank].has_ended()) fail("the block of rank ", rank, " has ended");
  return blocks_[rank];
}

void Cluster::sync(Block& block) {
  const int thread = block.thread().index;
  block.shared.send_fence(block.cluster_barrier.fence, thread);
  ++arrived_threads_;
  if (!release_if_complete()) {
    block.scheduler.sleep(block.cluster_barrier.waiters, [this] {
      return text("the cluster, of whose ", live_threads(), " threads ", arrived_threads_,
                  " have arrived");
    });
  }
  block.shared.receive_fence(block.cluster_barrier.fence, thread);
}

int Cluster::live_threads() const {
  int threads = 0;
  for (const Block& block : blocks_) threads += block.scheduler.live_threads();
  return threads;
}

bool Cluster::release_if_complete() {
  if (arrived_threads_ != live_threads()) return false;
  arrived_threads_ = 0;
  for (Block& block : blocks_) block.scheduler.wake(block.cluster_barrier.waiters);
  return true;
}

void Cluster::report_deadlock() const {
  std::string report;
  for (const Block& block : blocks_) {
    report += text(report.empty() ? "" : "\n", "block ", block.index, ": ",
                   block.has_ended() ? "ended" : "deadlock" + block.scheduler.describe());
  }
  throw Fault(report);
}

void sync_cluster(Site site) {
  Block& block = Block::enter("sync_cluster", site, Needs::kSm90OrLater);
  block.cluster.sync(block);
}

}  // namespace pagewarp::sim
