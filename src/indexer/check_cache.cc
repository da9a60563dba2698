#include "indexer/check_cache.h"

#include <bit>
#include <cstdint>
#include <limits>
#include <string>

namespace pagewarp::indexer {
namespace {

constexpr int kFp8Width = data_bytes(false) + kScaleBytes;
constexpr int kFp4Width = data_bytes(true) + kScaleBytes;

TensorView without_head_axis(TensorView cache) {
  if (cache.rank == 4 && cache.shape[2] == 1) {
    cache.rank = 3;
    cache.shape[2] = cache.shape[3];
    cache.strides[2] = cache.strides[3];
  }
  return cache;
}

void check_pages(const Checker& check, const TensorView& cache) {
  if (is_empty(cache)) return;
  if (cache.strides[2] != 1 || cache.strides[1] != cache.shape[2]) {
    check.fail("cache has shape " + shape_string(cache) + " and a token stride of " +
               std::to_string(cache.strides[1]) + "; the bytes of each page must be contiguous");
  }
  if (cache.shape[0] > 1) {
    check.range("the page stride of cache", cache.strides[0], 0, std::numeric_limits<u32>::max());
  }
  TensorView pages = cache;
  pages.rank = 2;
  pages.shape[1] *= cache.shape[2];
  pages.strides[1] = 1;
  check.rows("cache, as rows of one page,", pages, 16);
}

}  // namespace

Cache check_cache(const Checker& check, const TensorView& cache, Device device,
                  bool interleaved_scales) {
  const TensorView view = without_head_axis(cache);
  check.tensor("cache", view, device, DType::kUInt8, {{"pages"}, {"page_size"}, {"width"}});
  const std::int64_t page_size = view.shape[1];
  const std::int64_t width = view.shape[2];
  if (width != kFp8Width && width != kFp4Width) {
    check.fail("cache has shape " + shape_string(cache) + "; its width must be " +
               std::to_string(kFp8Width) + " bytes for FP8 or " + std::to_string(kFp4Width) +
               " for MXFP4");
  }
  if (page_size != 32 && page_size != 64 && page_size != 128) {
    check.fail("cache has shape " + shape_string(cache) + "; its page_size must be 32, 64 or 128");
  }
  if (interleaved_scales && (width != kFp4Width || page_size != 128)) {
    check.fail("interleaved_scales is set, and cache has shape " + shape_string(cache) +
               "; it needs MXFP4 and a page_size of 128");
  }
  check.range("the page count of cache", view.shape[0], 0,
              std::numeric_limits<int>::max() / page_size);
  check_pages(check, view);
  return {.data = static_cast<u8*>(view.data),
          .page_stride = view.strides[0],
          .pages = static_cast<int>(view.shape[0]),
          .page_shift = std::countr_zero(static_cast<unsigned>(page_size)),
          .fp4 = width == kFp4Width,
          .interleaved_scales = interleaved_scales};
}

}  // namespace pagewarp::indexer
