#include "mla/hopper_args.h"

#include <cstdint>

namespace pagewarp::mla {
namespace {

constexpr int kPanelChannels = 64;
constexpr int kPanelBytes = 128;

/// TMA takes strides that are positive and under 2^40.
bool is_mappable(const CacheRows& rows, int pages) {
  const auto fits = [](i64 stride) { return stride > 0 && stride < (i64{1} << 40); };
  return rows.data != nullptr && fits(rows.slot_stride) && (pages == 1 || fits(rows.page_stride));
}

TensorMap map_of(CudaDevice& device, const Cache& cache, const CacheRows& rows, int channels) {
  const auto size = [](i64 value) { return static_cast<std::uint64_t>(value); };
  const auto panels = static_cast<std::uint32_t>(channels / kPanelChannels);
  const i64 page_stride = cache.pages == 1 ? kPanelBytes : rows.page_stride;
  return device.tensor_map(
      {.data = rows.data,
       .element_bytes = 2,
       .rank = 4,
       .sizes = {kPanelChannels, size(cache.page_size.value), panels, size(cache.pages)},
       .stride_bytes = {size(rows.slot_stride), kPanelBytes, size(page_stride)},
       .box = {kPanelChannels, kStepKeys, panels, 1}});
}

u32 common_row_stride(const Cache& cache) {
  const i64 stride =
      cache.page_size.value == 1 ? cache.latent.page_stride : cache.latent.slot_stride;
  const auto has_it = [&](const CacheRows& rows) {
    return rows.data == nullptr ||
           ((cache.page_size.value == 1 || rows.slot_stride == stride) &&
            (cache.pages == 1 || rows.page_stride == stride * cache.page_size.value));
  };
  constexpr i64 kLimit = i64{1} << 32;
  const bool fits =
      stride > 0 && stride < kLimit && i64{cache.pages} * cache.page_size.value <= kLimit;
  return fits && has_it(cache.latent) && has_it(cache.rope) && has_it(cache.scales)
             ? static_cast<u32>(stride)
             : 0;
}

}  // namespace

HopperArgs hopper_arguments(CudaDevice& device, const Config& config, const RunArgs& run) {
  const Cache& cache = run.problem.cache;
  if (config.sparse || is_fp8(config.latent_type) || cache.page_size.value % kStepKeys != 0 ||
      !is_mappable(cache.latent, cache.pages) || !is_mappable(cache.rope, cache.pages)) {
    return {.row_stride = common_row_stride(cache), .run = run};
  }
  return {.latent_map = map_of(device, cache, cache.latent, kLatentDim),
          .rope_map = map_of(device, cache, cache.rope, kRopeDim),
          .has_maps = true,
          .run = run};
}

}  // namespace pagewarp::mla
