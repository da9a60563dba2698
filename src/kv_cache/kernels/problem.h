// One append to a cache, as the kernel and the CPU see it once it has been checked.
#pragma once

#include "attention/kernels/problem.h"
#include "device/row_lanes.h"
#include "device/types.h"
#include "kv_cache/kernels/slot_list.h"

namespace pagewarp::kv_cache {

constexpr int kMaxDim = 1024;

/// What a row of zeros gets as its computed scale, so that it can be divided by: 2^-100.
constexpr float kLeastScale = 0x1p-100F;

struct Config {
  Element type;
  Element cache_type;
  int head_dim;
  int value_dim;
  bool compute_scales;

  [[nodiscard]] constexpr bool quantises() const { return type != cache_type; }

  /// Columns that a lane takes at a time: 16 bytes of the cache, where its rows allow.
  [[nodiscard]] constexpr int span() const {
    return is_fp8(cache_type) && head_dim % 16 == 0 && value_dim % 16 == 0 ? 16 : 8;
  }

  [[nodiscard]] constexpr RowLanes row_lanes() const {
    return RowLanes::of(greater(head_dim, value_dim) / span());
  }

  friend constexpr bool operator==(const Config&, const Config&) = default;
};

/// Keys, or values. The cache is written, and so are the scales if they are computed.
struct Side {
  attn::HeadRows source;
  attn::KvRows cache;
  attn::RowScales scales;
};

struct Place {
  int page;
  int slot;
  int head;

  [[nodiscard]] constexpr u8* in(const attn::KvRows& rows) const {
    return const_cast<u8*>(rows.row(page, slot, head));
  }
};

struct Problem {
  Side k;
  Side v;
  SlotList slots;
  int rows;  ///< Tokens times heads.
  Divisor heads;
  Divisor page_slots;  ///< An unpaged cache is one page.

  /// For a slot inside the cache.
  [[nodiscard]] constexpr Place place_of(int slot, int head) const {
    const int page = page_slots.quotient(slot);
    return {page, slot - (page * page_slots.value), head};
  }
};

/// The scale that takes a row's largest magnitude to the largest number of the cache's type.
constexpr float fitting_scale(float magnitude, float largest) {
  return greater(magnitude / largest, kLeastScale);
}

}  // namespace pagewarp::kv_cache
