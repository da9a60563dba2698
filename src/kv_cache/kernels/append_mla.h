// One append to an MLA cache, as the kernel and the CPU see it once it has been checked.
#pragma once

#include "device/row_lanes.h"
#include "device/types.h"
#include "kv_cache/kernels/slot_list.h"
#include "kv_cache/kernels/token_rows.h"
#include "mla/kernels/problem.h"

namespace pagewarp::kv_cache {

struct MlaConfig {
  static constexpr RowLanes kRow = RowLanes::of(mla::kLatentDim / 16);

  Element type;
  Element latent_type;
  Element rope_type;
  bool group_scales;

  friend constexpr bool operator==(const MlaConfig&, const MlaConfig&) = default;
};

struct MlaPlace {
  int page;
  int slot;

  [[nodiscard]] constexpr u8* in(const mla::CacheRows& rows) const {
    return const_cast<u8*>(rows.row(page, slot));
  }
};

struct MlaProblem {
  TokenRows latent;
  TokenRows rope;  ///< `data` is null if there are no rotary channels.
  mla::Cache cache;
  SlotList slots;
  int tokens;
  bool power_of_two_scales;

  /// For a slot inside the cache.
  [[nodiscard]] constexpr MlaPlace place_of(int slot) const {
    const int page = cache.page_size.quotient(slot);
    return {page, slot - (page * cache.page_size.value)};
  }
};

}  // namespace pagewarp::kv_cache
