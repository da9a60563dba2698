#include "instructions/thread.h"

#include "machine/block.h"

namespace pagewarp::sim {
namespace {

constexpr int kRegistersPerSm = 65536;
constexpr int kWarpsPerGroup = kWarpgroupThreads / kLanes;

int source_lane(Shuffle mode, int lane, int operand) {
  operand &= kLanes - 1;
  if (mode == Shuffle::kIndex) return operand;
  if (mode == Shuffle::kXor) return lane ^ operand;
  return lane >= operand ? lane - operand : lane;
}

void release(Block& block, Barrier& barrier) {
  barrier.arrived_threads = 0;
  barrier.all_of_last_round = barrier.all_so_far;
  barrier.all_so_far = true;
  ++barrier.round;
  block.scheduler.wake(barrier.waiters);
}

void count_warp(Block& block, int id, int threads) {
  Barrier& barrier = block.barriers[id];
  if (barrier.arrived_threads > 0 && barrier.expected_threads != threads) {
    fail("wrong barrier count: this warp gives ", threads, " threads for barrier ", id,
         ", and an earlier one gave ", barrier.expected_threads);
  }
  barrier.expected_threads = threads;
  barrier.arrived_threads += kLanes;
  if (barrier.arrived_threads == threads) release(block, barrier);
}

/// Returns the round of the barrier in which the warp arrived.
int arrive(Block& block, int id, int threads) {
  struct Operands {
    int id;
    int threads;
    int round;
  } mine{id, threads, 0};
  block.shared.send_fence(block.barriers[id].fence, block.thread().index);
  block.scheduler.converge(mine, [&](Lanes<Operands> lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lanes[lane].id != id || lanes[lane].threads != threads) {
        fail("lane ", lane, " gives another barrier or another count");
      }
      lanes[lane].round = block.barriers[id].round;
    }
    count_warp(block, id, threads);
  });
  return mine.round;
}

void arrive_and_wait(Block& block, int id, int threads) {
  const int round = arrive(block, id, threads);
  Barrier& barrier = block.barriers[id];
  if (barrier.round == round) {
    block.scheduler.sleep(barrier.waiters, [&barrier, id] {
      return text("barrier ", id, ", which has ", barrier.arrived_threads, " of ",
                  barrier.expected_threads, " threads");
    });
  }
  block.shared.receive_fence(barrier.fence, block.thread().index);
}

void check_named_barrier(const Block& block, int id, int threads) {
  if (id < 1 || id >= kBarriers) fail("the barrier is ", id, "; it must be 1 to 15");
  if (threads <= 0 || threads % kLanes != 0 || threads > block.launch.threads) {
    fail("wrong barrier count: ", threads, " is not a number of whole warps in a block of ",
         block.launch.threads, " threads");
  }
}

/// Waits until the pool can pay, which it always can for a decrease.
void set_registers(Block& block, int registers) {
  if (registers < 24 || registers > 256 || registers % 8 != 0) {
    fail("the count is ", registers, "; it must be a multiple of 8 from 24 to 256");
  }
  RegisterPool& pool = block.registers;
  int& held = pool.of_warp[block.thread().warp()];
  const int more = registers - held;
  block.scheduler.converge(registers, [](Lanes<int>) {});
  // The first lane to find enough takes them for its whole warp.
  while (held != registers && pool.spare < more) {
    block.scheduler.sleep(pool.waiters, [&pool, more] {
      return text(more, " more registers a thread, and the block has ", pool.spare, " to spare");
    });
  }
  if (held == registers) return;
  held = registers;
  pool.spare -= more;
  block.scheduler.wake(pool.waiters);
}

}  // namespace

int thread_index() { return Block::current().thread().index; }
int block_index() { return Block::current().index; }
int block_count() { return Block::current().launch.blocks; }

void sync_warp(Site site) {
  int unused = 0;
  Block::enter("sync_warp", site).scheduler.converge(unused, [](Lanes<int>) {});
}

u32 ballot(bool value, Site site) {
  u32 mine = value ? 1 : 0;
  Block::enter("vote", site).scheduler.converge(mine, [](Lanes<u32> lanes) {
    u32 votes = 0;
    for (int lane = 0; lane < kLanes; ++lane) votes |= lanes[lane] << lane;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = votes;
  });
  return mine;
}

Reductions reduce_lanes(int value, Site site) {
  Reductions mine{value, value, value};
  Block::enter("reduce", site).scheduler.converge(mine, [](Lanes<Reductions> lanes) {
    Reductions all = lanes[0];
    for (int lane = 1; lane < kLanes; ++lane) {
      all.sum = static_cast<int>(i64{all.sum} + lanes[lane].sum);
      all.min = lesser(all.min, lanes[lane].min);
      all.max = greater(all.max, lanes[lane].max);
    }
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = all;
  });
  return mine;
}

u64 shuffle(Shuffle mode, u64 value, int operand, Site site) {
  Block& block = Block::enter("shuffle", site);
  struct Operands {
    u64 value;
    int source;
    u64 result;
  } mine{value, source_lane(mode, block.thread().lane(), operand), 0};
  block.scheduler.converge(mine, [](Lanes<Operands> lanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane].result = lanes[lanes[lane].source].value;
  });
  return mine.result;
}

void sync_block(Site site) {
  Block& block = Block::enter("sync_block", site);
  arrive_and_wait(block, 0, block.launch.threads);
}

bool release_block_barrier_if_complete(Block& block) {
  Barrier& barrier = block.barriers[0];
  if (barrier.arrived_threads != block.scheduler.live_warps() * kLanes) return false;
  release(block, barrier);
  return true;
}

void sync_named(int id, int threads, Site site) {
  Block& block = Block::enter("sync_named", site);
  check_named_barrier(block, id, threads);
  arrive_and_wait(block, id, threads);
}

bool all_at_barrier(int id, int threads, bool value, Site site) {
  Block& block = Block::enter("all_at_barrier", site);
  check_named_barrier(block, id, threads);
  Barrier& barrier = block.barriers[id];
  barrier.all_so_far = barrier.all_so_far && value;
  arrive_and_wait(block, id, threads);
  return barrier.all_of_last_round;
}

void arrive_named(int id, int threads, Site site) {
  Block& block = Block::enter("arrive_named", site);
  check_named_barrier(block, id, threads);
  arrive(block, id, threads);
}

void wait_for_previous_kernel() {
  Block& block = Block::current();
  // A warp that goes on without this wait gets its chance to be caught.
  if (block.launch.dependent && !block.has_waited) block.scheduler.linger();
  block.has_waited = true;
}

void let_next_kernel_start() {
  Block& block = Block::current();
  if (!block.has_waited) block.let_next_start_early = true;
}

RegisterPool::RegisterPool(const KernelEntry& kernel, int warps) {
  const int share = kRegistersPerSm / (kernel.max_threads * greater(kernel.blocks_per_sm, 1));
  of_warp.assign(warps, lesser(share / 8 * 8, 256));
}

void RegisterPool::check_warpgroups_agree() const {
  for (std::size_t warp = 0; warp < of_warp.size(); ++warp) {
    if (of_warp[warp] != of_warp[warp - warp % kWarpsPerGroup]) {
      fail("only a part of warpgroup ", warp / kWarpsPerGroup, " changed its register count");
    }
  }
}

void shrink_registers(int registers, Site site) {
  Block& block = Block::enter("shrink_registers", site, Needs::kSm90Only);
  const int held = block.registers.of_warp[block.thread().warp()];
  if (registers > held) fail("it asks for ", registers, " registers and has only ", held);
  set_registers(block, registers);
}

void grow_registers(int registers, Site site) {
  Block& block = Block::enter("grow_registers", site, Needs::kSm90Only);
  const int held = block.registers.of_warp[block.thread().warp()];
  if (registers < held) fail("it asks for ", registers, " registers and already has ", held);
  set_registers(block, registers);
}

}  // namespace pagewarp::sim
