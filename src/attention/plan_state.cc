#include "attention/plan_state.h"

#include <atomic>
#include <random>

namespace pagewarp::attn {

double share_of_extra(WorkspaceSize size, std::size_t bytes) {
  if (bytes >= size.preferred) return 1;
  return static_cast<double>(bytes - size.minimum) /
         static_cast<double>(size.preferred - size.minimum);
}

u32 new_plan_tag() {
  // The top bits keep it away from zeros, small integers and the usual fill patterns.
  static std::atomic<u32> next{std::random_device{}()};
  return 0x60000000U | (next++ & 0x0FFFFFFFU);
}

Status take_faults(CudaDevice& device, WorkspaceHeader* header, u32 plan_tag, Stream stream) {
  PlanStatus status{};
  device.read(&status, &header->status, sizeof status, stream);
  if (status.plan_tag != plan_tag || status.faults == 0) return kStatusOk;
  device.zero(&header->status.faults, sizeof status.faults, stream);
  return status.faults;
}

}  // namespace pagewarp::attn
