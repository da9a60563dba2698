#include "indexer/cuda.h"

#include <string>

#include "indexer/choose.h"
#include "runtime/config_text.h"
#include "runtime/cuda_device.h"
#include "runtime/kernel_for.h"

namespace pagewarp::indexer {

KernelSource kernel_source(const Config& config, const DeviceLimits& limits) {
  const Form& form = config.form;
  const std::string fields = ".form = {" + field("fp4", form.fp4) + field("ragged", form.ragged) +
                             field("heads", form.heads) + field("narrow", form.narrow) + "}, " +
                             field("hopper", config.hopper) + field("tokens", config.tokens) +
                             field("warpgroups", config.warpgroups) +
                             field("stages", config.stages) +
                             field("blocks_per_sm", config.blocks_per_sm);
  return {.entry = "indexer_logits",
          .text = configured_text("indexer", fields, "logits.cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = config.threads(),
          .shared_bytes = config.shared_bytes()};
}

KernelSource kernel_source(ScheduleConfig /*config*/, const DeviceLimits& limits) {
  return {.entry = "indexer_schedule",
          .text = "#include \"indexer/kernels/schedule.cuh\"\n",
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = kScheduleThreads,
          .shared_bytes = kScheduleSharedBytes};
}

void run_on_cuda(int device_index, Form form, const Problem& problem, Stream stream) {
  CudaDevice& device = CudaDevice::get(device_index);
  const DeviceLimits limits = device.usable_limits();
  const Config config = choose_config(form, problem.rows.tokens, limits);
  const LogitsArgs args = divide_work(problem, config, limits);
  device.launch(kernel_for(device, config), args.problem.shares * args.share_blocks.value, &args,
                stream);
}

void run_on_cuda(int device_index, const ScheduleProblem& problem, Stream stream) {
  launch_kernel(device_index, ScheduleConfig{}, 1, problem, stream);
}

}  // namespace pagewarp::indexer
