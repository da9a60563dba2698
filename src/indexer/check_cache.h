// The check of the indexer's paged cache, for the calls that read it and the one that writes it.
#pragma once

#include "core/checks.h"
#include "indexer/kernels/cache.h"
#include "pagewarp/tensor.h"

namespace pagewarp::indexer {

/// `cache` is [pages, page_size, width] or [pages, page_size, 1, width], and its width picks the
/// format. Every slot of a cache that passes fits in an int.
Cache check_cache(const Checker& check, const TensorView& cache, Device device,
                  bool interleaved_scales);

}  // namespace pagewarp::indexer
