// Eight columns of a row, in one lane's registers.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/span.h"
#include "device/types.h"

namespace pagewarp {

using SpanFloats = float[kSpanColumns];

/// Where the columns of a span lie. If a row's alignment allows only short runs, `lanes` adjacent
/// lanes take runs in turn, so that each instruction still moves adjacent bytes.
struct Weave {
  int run = kSpanColumns;
  int lanes = 1;
  int access = run;  ///< The columns of a run that may move together.

  /// The first column of a lane's span, among those of adjacent lanes.
  [[nodiscard]] constexpr int first(u32 lane) const {
    if (run == kSpanColumns) return static_cast<int>(lane) * kSpanColumns;
    return static_cast<int>((lane / lanes * lanes * kSpanColumns) + (lane % lanes * run));
  }

  /// From a span's first column to the start of the run that holds its element `i`.
  [[nodiscard]] constexpr int run_start(int i) const { return i / run * run * lanes; }
  [[nodiscard]] constexpr int column(int i) const { return run_start(i) + (i % run); }
};

/// A span as it is stored. It starts at column `first` of a row, and is cut at column `end`, which
/// is not inside a run: the rest reads as zeros and is not written.
template <Element kType, Weave kWeave = Weave{}>
struct StoredSpan {
  static constexpr int kBytes = element_bytes(kType);
  static constexpr int kPieceColumns = run_alignment(kSpanColumns, kBytes) / kBytes;
  static constexpr int kPieces = kSpanColumns / kPieceColumns;
  using Piece = Stored<kType, kPieceColumns>;

  Piece pieces[kPieces];

  static PW_INLINE StoredSpan load(const u8* row, int first, int end) {
    static_assert(kBytes > 1);
    const u8* start = row + (first * kBytes);
    StoredSpan span{};
    PW_UNROLL
    for (int i = 0; i < kSpanColumns; i += kAccessColumns) {
      const u8* address = start + (kWeave.column(i) * kBytes);
      const bool inside = first + kWeave.run_start(i) < end;
      if constexpr (kAccessBytes == 2) {
        const u32 code = inside ? ptx::load_global(reinterpret_cast<const u16*>(address)) : 0;
        span.word(i) |= code << shift_of(i);
      } else if (inside) {
        const auto words = ptx::load_global(reinterpret_cast<const Words*>(address));
        PW_UNROLL
        for (int j = 0; j < kAccessBytes / 4; ++j) span.word(i, j) = words.at[j];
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
    PW_UNROLL
    for (int i = 0; i < kSpanColumns; i += kAccessColumns) {
      u8* address = start + (kWeave.column(i) * kBytes);
      if (first + kWeave.run_start(i) >= end) continue;
      if constexpr (kAccessBytes == 1) {
        ptx::store_global(address, static_cast<u8>(word(i) >> shift_of(i)));
      } else if constexpr (kAccessBytes == 2) {
        ptx::store_global(reinterpret_cast<u16*>(address),
                          static_cast<u16>(word(i) >> shift_of(i)));
      } else {
        Words words;
        PW_UNROLL
        for (int j = 0; j < kAccessBytes / 4; ++j) words.at[j] = word(i, j);
        ptx::store_global(reinterpret_cast<Words*>(address), words);
      }
    }
  }

 private:
  static constexpr int kAccessBytes = run_alignment(kWeave.access, kBytes);
  static constexpr int kAccessColumns = kAccessBytes / kBytes;
  using Words = Vector<u32, ceil_div(kAccessBytes, 4)>;

  static constexpr int word_of(int i) { return i % kPieceColumns * kBytes / 4; }
  static constexpr int shift_of(int i) { return 8 * (i * kBytes % 4); }

  /// The word that holds element `i`, or one that is `later`.
  PW_INLINE u32& word(int i, int later = 0) {
    return pieces[i / kPieceColumns].at[word_of(i) + later];
  }
  [[nodiscard]] PW_INLINE u32 word(int i, int later = 0) const {
    return pieces[i / kPieceColumns].at[word_of(i) + later];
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
