// The public `append_kv`: check the arguments, then hand them to the device's back end.
#include "kv_cache/checks.h"
#include "kv_cache/cpu.h"
#include "kv_cache/cuda.h"
#include "pagewarp/kv_cache.h"
#include "trace/record.h"

namespace pagewarp {

void append_kv(const AppendTensors& tensors, const AppendOptions& options, Stream stream) {
  const auto [config, problem] = kv_cache::check_append(Checker{"append_kv"}, tensors, options);
  if (problem.rows == 0) return;
  if (trace::enabled()) trace::record_append(tensors, options);
  if (tensors.k.device.kind == DeviceKind::kCpu) {
    kv_cache::run_on_cpu(config, problem);
  } else {
    kv_cache::run_on_cuda(tensors.k.device.index, config, problem, stream);
  }
}

}  // namespace pagewarp
