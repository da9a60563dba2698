#include "pagewarp/top_k.h"

#include "core/element.h"
#include "topk/checks.h"
#include "topk/cpu.h"
#include "topk/cuda.h"
#include "trace/record_deepseek.h"

namespace pagewarp {

void top_k(const TopKTensors& tensors, TieBreak ties, Stream stream) {
  const topk::Problem problem = topk::check_top_k(Checker{"top_k"}, tensors, ties);
  if (problem.rows == 0) return;
  if (trace::enabled()) trace::record_top_k(tensors);
  const Device device = tensors.scores.device;
  const Element type = element_of(tensors.scores.dtype);
  if (device.kind == DeviceKind::kCpu) {
    topk::run_on_cpu(type, problem);
  } else {
    topk::run_on_cuda(device.index, type, problem, stream);
  }
}

}  // namespace pagewarp
