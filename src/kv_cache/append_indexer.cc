// The public `append_indexer`: check the arguments, then hand them to the device's back end.
#include "core/checks.h"
#include "core/element.h"
#include "indexer/check_cache.h"
#include "kv_cache/cpu.h"
#include "kv_cache/cuda.h"
#include "kv_cache/slots.h"
#include "kv_cache/token_rows.h"
#include "pagewarp/indexer.h"
#include "trace/record_deepseek.h"

namespace pagewarp {

void append_indexer(const AppendIndexerTensors& tensors, const AppendIndexerOptions& options,
                    Stream stream) {
  const Checker check{"append_indexer"};
  const TensorView& k = tensors.k;
  check.shape("k", k, {{"tokens"}, {"channels", indexer::kChannels}});
  check.dtype("k", k, {DType::kFloat16, DType::kBFloat16, DType::kFloat32});
  const indexer::Cache cache =
      indexer::check_cache(check, tensors.cache, k.device, options.interleaved_scales);
  check.distinct_elements("cache", tensors.cache);
  check.apart("cache", tensors.cache, "k", k);
  const i64 capacity = i64{cache.pages} * cache.page_size();
  const kv_cache::IndexerProblem problem{
      .k = kv_cache::check_token_rows(check, "k", k),
      .cache = cache,
      .slots = kv_cache::check_slots(check, k.device,
                                     {tensors.slots, tensors.status, k.shape[0], capacity}),
      .tokens = static_cast<int>(k.shape[0]),
      .power_of_two_scales = options.power_of_two_scales || cache.fp4};
  const kv_cache::IndexerConfig config{.type = element_of(k.dtype), .fp4 = cache.fp4};
  if (problem.tokens == 0) return;
  if (trace::enabled()) trace::record_append_indexer(k, cache);
  if (k.device.kind == DeviceKind::kCpu) {
    kv_cache::run_on_cpu(config, problem);
  } else {
    kv_cache::run_on_cuda(k.device.index, config, problem, stream);
  }
}

}  // namespace pagewarp
