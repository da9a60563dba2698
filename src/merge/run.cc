#include "merge/run.h"

#include "merge/checks.h"
#include "merge/cpu.h"
#include "merge/cuda.h"
#include "pagewarp/merge.h"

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
                  const Scale& out_scale, Stream stream) {
  const auto [config, problem] =
      merge::check_merge(Checker{"merge_states"}, states, merged, out_scale);
  merge::run(merged.out.device, config, problem, stream);
}

}  // namespace pagewarp
