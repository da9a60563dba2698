// Eight adjacent columns of a row, in one lane's registers.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/span.h"
#include "device/types.h"

namespace pagewarp {

using SpanFloats = float[kSpanColumns];

/// A span as it is stored. It starts at column `first` of a row, and is cut at column `end`: the
/// rest reads as zeros and is not written. If `kAligned`, it is cut entirely or not at all, and its
/// address is a multiple of `span_alignment`. Otherwise it moves an element at a time.
template <Element kType, bool kAligned>
struct StoredSpan {
  static constexpr int kBytes = element_bytes(kType);
  static constexpr int kPieceColumns = span_alignment(kBytes) / kBytes;
  static constexpr int kPieces = kSpanColumns / kPieceColumns;
  using Piece = Stored<kType, kPieceColumns>;

  Piece pieces[kPieces];

  static PW_INLINE StoredSpan load(const u8* row, int first, int end) {
    const u8* start = row + (first * kBytes);
    StoredSpan span{};
    if constexpr (kAligned) {
      if (first >= end) return span;
      PW_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        span.pieces[i] = ptx::load_global(reinterpret_cast<const Piece*>(start) + i);
      }
    } else {
      PW_UNROLL
      for (int i = 0; i < kSpanColumns; ++i) {
        const u32 code = first + i < end ? load_element(start + (i * kBytes)) : 0;
        span.pieces[i / kPieceColumns].at[word_of(i)] |= code << shift_of(i);
      }
    }
    return span;
  }

  static PW_INLINE StoredSpan rounded(const SpanFloats& values) {
    StoredSpan span;
    PW_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      float part[kPieceColumns];
      PW_UNROLL
      for (int j = 0; j < kPieceColumns; ++j) part[j] = values[(i * kPieceColumns) + j];
      span.pieces[i] = from_floats<kType>(part);
    }
    return span;
  }

  PW_INLINE void widen(SpanFloats& values) const {
    PW_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      float part[kPieceColumns];
      to_floats<kType>(pieces[i], part);
      PW_UNROLL
      for (int j = 0; j < kPieceColumns; ++j) values[(i * kPieceColumns) + j] = part[j];
    }
  }

  PW_INLINE void store(u8* row, int first, int end) const {
    u8* start = row + (first * kBytes);
    if constexpr (kAligned) {
      if (first >= end) return;
      PW_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        ptx::store_global(reinterpret_cast<Piece*>(start) + i, pieces[i]);
      }
    } else {
      PW_UNROLL
      for (int i = 0; i < kSpanColumns; ++i) {
        const u32 code = pieces[i / kPieceColumns].at[word_of(i)] >> shift_of(i);
        if (first + i < end) store_element(start + (i * kBytes), code);
      }
    }
  }

 private:
  static constexpr int word_of(int column) { return column % kPieceColumns * kBytes / 4; }
  static constexpr int shift_of(int column) { return 8 * (column * kBytes % 4); }

  static PW_INLINE u32 load_element(const u8* address) {
    static_assert(kBytes > 1);
    return kBytes == 2 ? ptx::load_global(reinterpret_cast<const u16*>(address))
                       : ptx::load_global(reinterpret_cast<const u32*>(address));
  }

  static PW_INLINE void store_element(u8* address, u32 code) {
    if constexpr (kBytes == 1) {
      ptx::store_global(address, static_cast<u8>(code));
    } else if constexpr (kBytes == 2) {
      ptx::store_global(reinterpret_cast<u16*>(address), static_cast<u16>(code));
    } else {
      ptx::store_global(reinterpret_cast<u32*>(address), code);
    }
  }
};

/// Divides by a scale that is about to be quantised away. A plain product with the reciprocal would
/// round some ties the other way, so its remainder corrects it.
PW_INLINE void divide_span(SpanFloats& values, float scale) {
  const float reciprocal = 1 / scale;
  PW_UNROLL
  for (float& value : values) {
    const float guess = value * reciprocal;
    const float corrected = ptx::fma(-ptx::fma(guess, scale, -value), reciprocal, guess);
    value = fabsf(guess) < 0x1p20F ? corrected : guess;  // Infinities have no remainder.
  }
}

}  // namespace pagewarp
