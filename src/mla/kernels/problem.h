// One run of MLA, as every back end sees it once the arguments have been checked.
#pragma once

#include "attention/kernels/problem.h"
#include "device/types.h"

namespace pagewarp::mla {

constexpr int kLatentDim = 512;
constexpr int kRopeDim = 64;
constexpr int kScaleGroup = 128;  ///< Latent channels that share a scale.
constexpr int kMaxHeads = 256;

/// What changes a kernel's inner loop.
struct Config {
  Element type;  ///< Of queries and output, and of the products.
  Element latent_type;
  Element rope_type;
  bool group_scales;  ///< Whether the cache has a scale for each group of each row.
  bool sparse;
  int tile_rows;  ///< Query rows that a block takes at a time.

  friend constexpr bool operator==(const Config&, const Config&) = default;
};

/// A [page, slot] array of rows. Strides count bytes.
struct CacheRows {
  const u8* data;  ///< Null if the cache lacks this part.
  i64 page_stride;
  i64 slot_stride;

  [[nodiscard]] constexpr i64 offset(int page, int slot) const {
    return (static_cast<u32>(page) * page_stride) + (static_cast<u32>(slot) * slot_stride);
  }
  [[nodiscard]] constexpr const u8* row(int page, int slot) const {
    return data + offset(page, slot);
  }
};

/// A Scale that is the same for all rows.
struct Factor {
  const float* tensor;  ///< May be null.
  float value;

  template <class Load>
  [[nodiscard]] constexpr float get(Load load) const {
    return tensor == nullptr ? value : value * load(tensor);
  }
};

/// A latent channel is stored * `latent_scale` * its group's entry of `scales`.
struct Cache {
  CacheRows latent;
  CacheRows rope;
  CacheRows scales;  ///< Four floats a row.
  Factor latent_scale;
  Factor rope_scale;
  int pages;
  Divisor page_size;
};

/// Only for sparse MLA.
struct Slots {
  const int* entries;
  i64 stride;         ///< Entries from one token to the next.
  const int* counts;  ///< May be null. Adjacent.
  int width;
  int limit;  ///< Slots in the cache, or 2^31 - 1 if there are more.
};

struct Problem {
  attn::HeadRows q;
  attn::HeadRows q_rope;  ///< `data` is null if there are no rotary channels.
  attn::HeadRows out;
  attn::HeadRows lse;  ///< One float a row; `data` is null if it is not wanted.
  Cache cache;
  Slots slots;
  int query_tokens;
  Divisor heads;
  float scale;
  Factor q_scale;
  Factor out_scale;
  const float* sinks;  ///< May be null. Adjacent.
  bool causal;         ///< False for sparse MLA.
  bool lse_base2;
};

}  // namespace pagewarp::mla
