// The layout of the indexer's paged cache, for host and device.
#pragma once

#include "device/types.h"

namespace pagewarp::indexer {

inline constexpr int kChannels = 128;
inline constexpr int kScaleBytes = 4;  ///< For a key: one float32, or four UE8M0 bytes.

/// The bytes of a key's channels.
constexpr int data_bytes(bool fp4) { return fp4 ? kChannels / 2 : kChannels; }

/// A page holds its tokens' data, then a scale word for each.
struct Cache {
  u8* data;
  i64 page_stride;  ///< In bytes. Between two pages it is below 2^32.
  int pages;
  int page_shift;  ///< A page has 2^page_shift tokens.
  bool fp4;
  bool interleaved_scales;

  [[nodiscard]] constexpr int page_size() const { return 1 << page_shift; }
  [[nodiscard]] constexpr u8* page(int id) const { return data + (id * page_stride); }

  // In bytes from the start of a page, for the token at `offset` in it.

  [[nodiscard]] constexpr int data_offset(int offset) const { return offset * data_bytes(fp4); }

  [[nodiscard]] constexpr int scale_offset(int offset) const {
    const int word = interleaved_scales ? (4 * (offset & 31)) + (offset >> 5) : offset;
    return (data_bytes(fp4) << page_shift) + (word * kScaleBytes);
  }
};

}  // namespace pagewarp::indexer
