// Recognises the format of an MLA cache, or refuses it.
#pragma once

#include "core/checks.h"
#include "mla/kernels/problem.h"
#include "pagewarp/mla.h"

namespace pagewarp::mla {

/// Bytes of a packed record: e4m3 latent channels, their four scales, and bfloat16 rotary channels.
constexpr int kRecordBytes = kLatentDim + (4 * kLatentDim / kScaleGroup) + (2 * kRopeDim);

struct CacheFormat {
  Element latent_type;
  Element rope_type;  ///< `latent_type` if there are no rotary channels.
  bool group_scales;
};

struct CheckedCache {
  Cache cache;  ///< Strides that no address depends on are 0. An empty cache has null pointers.
  CacheFormat format;
  bool has_rope;

  [[nodiscard]] i64 slots() const { return i64{cache.pages} * cache.page_size.value; }
};

/// `query_type` is kFloat16 or kBFloat16. The page size is that of the tensors.
CheckedCache check_cache(const Checker& check, const MlaCache& cache, DType query_type,
                         Device device);

/// A scale that is a number, or a tensor of one element.
Factor check_factor(const Checker& check, const char* name, const Scale& scale, Device device);

}  // namespace pagewarp::mla
