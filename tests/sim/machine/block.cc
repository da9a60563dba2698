#include "machine/block.h"

#include <algorithm>

namespace pagewarp::sim {

Block::Block(const Launch& of_launch, Cluster& of_cluster, int block_index,
             GlobalMemory& global_memory, const InFlight& earlier, Random& choices)
    : launch(of_launch),
      cluster(of_cluster),
      index(block_index),
      random(choices),
      scheduler(launch.threads, index % launch.cluster, random,
                [this] {
                  launch.kernel->body(launch.args);
                  check_no_wgmma_pending(*this);
                }),
      shared(launch.shared_bytes, launch.threads),
      registers(*launch.kernel, scheduler.warp_count()),
      eager(random.one_in(4)),
      copies(launch.threads),
      global_(global_memory),
      in_flight_(earlier) {
  for (int i = 0; i < launch.threads / kWarpgroupThreads; ++i) warpgroups.emplace_back(random);
}

bool Block::take_turn() {
  current_ = this;
  advance(false);
  // The wait for the previous kernel must not keep the blocks of a cluster in step.
  if (!scheduler.take_turn()) return !has_waited && scheduler.wake_lingering_warp();
  if (has_ended()) {
    tma.check_none_pending();
    copies.check_none_pending();
    registers.check_warpgroups_agree();
  }
  return true;
}

bool Block::advance(bool stuck) {
  const bool released = stuck && release_block_barrier_if_complete(*this);
  return released || tma.advance(*this, stuck) || copies.advance(*this, stuck);
}

void Block::check_arch(Needs needs) const {
  const int arch = launch.kernel->feature_arch;
  if (arch < 90 || (needs == Needs::kSm90Only && arch != 90)) {
    fail("sm_", arch, " does not have this instruction");
  }
}

void Block::check_global(Access access, const void* address, int bytes, int alignment) {
  const Allocation& allocation = global_.find(address, bytes);
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(address) - allocation.start;
  if ((offset & (alignment - 1)) != 0) {
    fail("misaligned global access: ", hex(address), " is not a multiple of ", alignment);
  }
  if (allocation.device != launch.device) {
    fail(hex(address), " is on device ", allocation.device, ", and the kernel runs on device ",
         launch.device);
  }
  if (access == Access::kPrefetch) return;
  u32* first_writer = allocation.last_writers.get() + offset / 4;
  u32* last_writer = allocation.last_writers.get() + (offset + bytes - 1) / 4;
  if (launch.dependent && !has_waited) check_overlap(first_writer, last_writer);
  // Atomics are left out, since two kernels may apply them to one word at once.
  if (access == Access::kStore) std::fill(first_writer, last_writer + 1, launch.id);
}

void Block::check_overlap(const u32* first_writer, const u32* last_writer) const {
  if (in_flight_.anything) fail("global access before wait_for_previous_kernel");
  const std::vector<u32>& ids = in_flight_.launch_ids;
  if (std::find_first_of(first_writer, last_writer + 1, ids.begin(), ids.end()) !=
      last_writer + 1) {
    fail("global access before wait_for_previous_kernel, to memory that the previous kernel wrote");
  }
}

}  // namespace pagewarp::sim
