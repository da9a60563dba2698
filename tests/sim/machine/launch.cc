#include "machine/launch.h"

#include <cstring>
#include <numeric>
#include <utility>

#include "machine/cluster.h"

namespace pagewarp::sim {
namespace {

std::vector<int> shuffled_indices(int count, Random& random) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int i = 1; i < count; ++i) std::swap(order[i], order[random.below(i + 1)]);
  return order;
}

}  // namespace

void run(const Launch& launch, GlobalMemory& memory, InFlight& in_flight, Random& random) {
  // The caller's arguments need not be aligned, and TensorMap is their most aligned member.
  std::vector<TensorMap> args(launch.kernel->args_bytes / sizeof(TensorMap) + 1);
  std::memcpy(args.data(), launch.args, launch.kernel->args_bytes);
  Launch aligned = launch;
  aligned.args = args.data();

  // After a fault the next launch must assume the worst.
  InFlight earlier = std::exchange(in_flight, InFlight{});
  bool waited = !launch.dependent;
  bool waited_before_next = !launch.dependent;
  for (const int index : shuffled_indices(launch.blocks / launch.cluster, random)) {
    Cluster cluster(aligned, index, memory, earlier, random);
    try {
      cluster.run();
    } catch (const Fault& fault) {
      fail("kernel ", launch.name, ", ", fault.what());
    }
    for (const Block& block : cluster.blocks()) {
      waited |= block.has_waited;
      waited_before_next |= block.has_waited && !block.let_next_start_early;
    }
  }
  if (!waited) {
    fail("kernel ", launch.name,
         ": no thread of a dependent launch called wait_for_previous_kernel, ",
         "so the next kernel could overtake the previous one");
  }

  // The next launch needs leave from every block, so one that waits first holds it back.
  in_flight = waited_before_next ? InFlight{false, {}} : std::move(earlier);
  in_flight.launch_ids.push_back(launch.id);
}

}  // namespace pagewarp::sim
