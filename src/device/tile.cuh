// Tiles in shared memory, in the one layout that TMA, wgmma and ldmatrix all read without
// conflicts.
//
// Rows are cut into panels of 128 bytes: all rows of the first panel, then all rows of the next.
// Within a panel, 16-byte chunk c of row r is stored at chunk c ^ (r & 7).
#pragma once

#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp {

template <int kRows, int kRowBytes>
struct Tile {
  static_assert(kRows % 8 == 0 && kRowBytes % 8 == 0);
  static constexpr int kPanels = ceil_div(kRowBytes, 128);
  static constexpr int kPanelBytes = kRows * 128;
  static constexpr int kBytes = kPanels * kPanelBytes;

  ptx::SharedAddress base;  ///< A multiple of 1024.

  [[nodiscard]] PW_INLINE ptx::SharedAddress chunk(int row, int index) const {
    return base + ((index >> 3) * kPanelBytes) + (row * 128) + (((index ^ row) & 7) << 4);
  }

  /// From the address of one chunk to that of another, `rows` down and `chunks` along. These are
  /// constants that share no bit with the first chunk's row and index, so this costs at most an
  /// xor.
  static PW_INLINE ptx::SharedAddress moved(ptx::SharedAddress from, int rows, int chunks) {
    return (from ^ (((chunks ^ rows) & 7) << 4)) + ((chunks >> 3) * kPanelBytes) + (rows * 128);
  }

  /// For wgmma: bytes 32 * step onwards of the rows from `first_row`, with K along the row.
  [[nodiscard]] PW_INLINE u64 descriptor(int step, int first_row = 0) const {
    return describe(base + (first_row * 128), ((step >> 2) * kPanelBytes) + ((step & 3) * 32), 16);
  }

  /// For wgmma: rows 16 * step onwards, with N along the row.
  [[nodiscard]] PW_INLINE u64 transposed_descriptor(int step) const {
    return describe(base, step * 2048, kPanelBytes);
  }

  /// Starts copying `kCount` (at most 32) rows, from `first_row` on; the whole warp calls it.
  /// Lane i gives the source of row i, or null for zeros. Panels are padded with zeros too.
  /// `policy` is nothing, or an L2 policy.
  template <int kCount, class... Policy>
  PW_INLINE void copy_rows(int first_row, const u8* lane_source,
                           [[maybe_unused]] Policy... policy) const {
    static_assert(kCount % 4 == 0 && kCount <= 32);
    const int column = lane_index() & 7;
    const ptx::SharedAddress first = chunk(first_row + (lane_index() >> 3), column);
    PW_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      const int row = i + (lane_index() >> 3);
      const u64 source = ptx::shuffle(reinterpret_cast<u64>(lane_source), row);
      PW_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const int byte = (panel * 128) + (column * 16);
        const auto* from = reinterpret_cast<const u8*>(source + byte);
        const ptx::SharedAddress to = moved(first, i, panel * 8);
        if constexpr (kRowBytes % 16 == 0) {
          ptx::copy_async(to, from, source != 0 && byte < kRowBytes, policy...);
        } else {
          ptx::copy_async_half(to, from, source != 0 && byte < kRowBytes);
          ptx::copy_async_half(to + 8, from + 8, source != 0 && byte + 8 < kRowBytes);
        }
      }
    }
  }

 private:
  // The constant offset is added last, so that all steps share one run-time value.
  static PW_INLINE u64 describe(ptx::SharedAddress start, int offset, int leading_bytes) {
    constexpr u64 kSwizzle128AndStride1024 = u64{0x40000040} << 32;
    const u32 constant = (offset >> 4) + ((leading_bytes >> 4) << 16);
    return kSwizzle128AndStride1024 | ((start >> 4) + constant);
  }
};

}  // namespace pagewarp
