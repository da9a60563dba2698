#include "indexer/run.h"

#include "indexer/cpu.h"
#include "indexer/cuda.h"
#include "pagewarp/indexer.h"
#include "runtime/cuda_device.h"
#include "trace/record_deepseek.h"

namespace pagewarp {

void indexer::run(const Logits& logits, Stream stream) {
  if (logits.problem.rows.count == 0) return;
  if (logits.device.kind == DeviceKind::kCpu) {
    run_on_cpu(logits.form, logits.problem);
  } else {
    run_on_cuda(logits.device.index, logits.form, logits.problem, stream);
  }
}

void indexer_logits(const IndexerQueries& queries, const IndexerKeys& keys,
                    const IndexerLogits& out, Stream stream) {
  const Checker check{"indexer_logits"};
  indexer::Logits logits = indexer::check_inputs(check, queries, keys);
  indexer::check_output(check, out, logits);
  indexer::check_apart(check, {{"out", out.logits}}, queries, keys);
  if (trace::enabled() && logits.problem.rows.count > 0) {
    trace::record_indexer_logits(logits, out.logits);
  }
  indexer::run(logits, stream);
}

int indexer_schedule_rows(Device device) {
  return device.kind == DeviceKind::kCpu ? 2 : CudaDevice::get(device.index).limits().sms + 1;
}

void indexer_schedule(const TensorView& lengths, const TensorView& schedule, Stream stream) {
  const indexer::ScheduleProblem problem =
      indexer::check_schedule(Checker{"indexer_schedule"}, lengths, schedule);
  if (trace::enabled()) trace::record_indexer_schedule(lengths);
  if (lengths.device.kind == DeviceKind::kCpu) {
    indexer::run_on_cpu(problem);
  } else {
    indexer::run_on_cuda(lengths.device.index, problem, stream);
  }
}

}  // namespace pagewarp
