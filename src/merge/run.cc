#include "merge/run.h"

#include "merge/checks.h"
#include "merge/cpu.h"
#include "merge/cuda.h"
#include "pagewarp/merge.h"
#include "trace/record.h"

namespace pagewarp {

void merge::run(Device device, const Config& config, const Problem& problem, Stream stream) {
  if (problem.rows == 0) return;
  if (device.kind == DeviceKind::kCpu) {
    run_on_cpu(config, problem);
  } else {
    run_on_cuda(device.index, config, problem, stream);
  }
}

void merge_states(std::span<const AttentionState> states, const AttentionState& merged,
                  const Scale& out_scale, bool lse_base2, Stream stream) {
  auto [config, problem] = merge::check_merge(Checker{"merge_states"}, states, merged, out_scale);
  problem.lse_base2 = lse_base2;
  if (trace::enabled() && problem.rows > 0) trace::record_merge(states, merged);
  merge::run(merged.out.device, config, problem, stream);
}

}  // namespace pagewarp
