// One append to the indexer's cache, as the kernel and the CPU see it once it has been checked.
#pragma once

#include "device/row_lanes.h"
#include "device/types.h"
#include "indexer/kernels/cache.h"
#include "kv_cache/kernels/slot_list.h"
#include "kv_cache/kernels/token_rows.h"

namespace pagewarp::kv_cache {

constexpr int kFp4Group = 32;  ///< Channels that share a scale in MXFP4.

struct IndexerConfig {
  static constexpr RowLanes kRow = RowLanes::of(indexer::kChannels / 16);

  Element type;
  bool fp4;

  friend constexpr bool operator==(const IndexerConfig&, const IndexerConfig&) = default;
};

struct IndexerPlace {
  u8* data;
  u8* scales;
};

struct IndexerProblem {
  TokenRows k;
  indexer::Cache cache;
  SlotList slots;
  int tokens;
  bool power_of_two_scales;  ///< Always, in MXFP4.

  /// For a slot inside the cache.
  [[nodiscard]] constexpr IndexerPlace place_of(int slot) const {
    u8* page = cache.page(slot >> cache.page_shift);
    const int offset = slot & (cache.page_size() - 1);
    return {page + cache.data_offset(offset), page + cache.scale_offset(offset)};
  }
};

}  // namespace pagewarp::kv_cache
