// A row of float32, fp16 or bf16 scores in global memory, at any alignment.
#pragma once

#include "device/ptx/cp_async.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp {

/// Places count scores from the 16-byte boundary at or before the row's start, so that it can
/// be copied in whole vectors. Nothing outside the row is read.
template <Element kType>
struct ScoreRow {
  static constexpr int kBytes = element_bytes(kType);
  static constexpr int kVectorPlaces = 16 / kBytes;

  /// The bits of four adjacent scores.
  using Four = Vector<u32, kBytes>;

  const u8* base;
  int first;  ///< The place of the first score.
  int end;

  static PW_INLINE ScoreRow at(const u8* scores, int length) {
    const int lead_bytes = static_cast<int>(reinterpret_cast<u64>(scores) & 15);
    return {scores - lead_bytes, lead_bytes / kBytes, (lead_bytes / kBytes) + length};
  }

  /// The bits of score `i` of a vector.
  template <int kWords>
  static PW_INLINE u32 bits_in(const Vector<u32, kWords>& words, int i) {
    if constexpr (kBytes == 4) return words.at[i];
    return i % 2 == 0 ? words.at[i / 2] & 0xFFFF : words.at[i / 2] >> 16;
  }

  static PW_INLINE float number(u32 bits) {
    if constexpr (kType == Element::kF16) return ptx::float_from_f16<0>(bits);
    return ptx::float_from_bits(kType == Element::kBF16 ? bits << 16 : bits);
  }

  [[nodiscard]] PW_INLINE int length() const { return end - first; }
  [[nodiscard]] PW_INLINE const u8* address(int place) const {
    return base + (static_cast<i64>(place) * kBytes);
  }
  [[nodiscard]] PW_INLINE bool has(int place, int count = 1) const {
    return place >= first && place + count <= end;
  }

  /// Bit i says whether the row has place `place + i`.
  [[nodiscard]] PW_INLINE u32 places_from(int place) const {
    const auto below = [](int count) { return count >= 32 ? ~0U : (1U << greater(count, 0)) - 1; };
    return below(end - place) & ~below(first - place);
  }

  [[nodiscard]] PW_INLINE u32 load(int place) const {
    if constexpr (kBytes == 4)
      return ptx::load_global(reinterpret_cast<const u32*>(address(place)));
    return ptx::load_global(reinterpret_cast<const u16*>(address(place)));
  }

  /// A warp starts to copy `kSpanBytes` from `place`, a 16-byte boundary, with cp.async. That skips
  /// L1, which is too small to have many loads in flight. The byte at offset x lands at
  /// `buffer + swizzle(x)`; places outside the row then hold anything.
  template <int kSpanBytes>
  PW_INLINE void copy_span(int place, ptx::SharedAddress buffer) const {
    const int lane_offset = lane_index() * 16;
    if (has(place, kSpanBytes / kBytes)) {
      const u8* source = address(place + (lane_offset / kBytes));
      PW_UNROLL
      for (int offset = 0; offset < kSpanBytes; offset += 512) {
        const u32 target = swizzle(lane_offset + (offset % 1024)) + (offset / 1024 * 1024);
        ptx::copy_async(buffer + target, source + offset, true);
      }
    } else if (place < end) {
      PW_NO_UNROLL
      for (int offset = lane_offset; offset < kSpanBytes; offset += 512) {
        const int from = place + (offset / kBytes);
        if (has(from, kVectorPlaces))
          ptx::copy_async(buffer + swizzle(offset), address(from), true);
      }
      copy_ends(place, kSpanBytes, buffer);
    }
  }

  /// Lanes that each read a run of adjacent vectors of a span then have no bank conflict.
  static PW_INLINE u32 swizzle(u32 offset) { return offset ^ (offset >> 3 & 0x70); }

  /// Lanes take a score each of the row's first and last vector, if the row has only part of it.
  PW_INLINE void copy_ends(int place, u32 span_bytes, ptx::SharedAddress buffer) const {
    const int lane = lane_index();
    const int vector = lane < kVectorPlaces ? 0 : greater(end & -kVectorPlaces, kVectorPlaces);
    const int own = vector + (lane % kVectorPlaces);
    const u32 offset = static_cast<u32>(own - place) * kBytes;
    if (lane >= 2 * kVectorPlaces || offset >= span_bytes) return;
    if (!has(own) || has(vector, kVectorPlaces)) return;
    if constexpr (kBytes == 4) {
      ptx::copy_async_word(buffer + swizzle(offset), address(own), true);
    } else {
      ptx::store_shared(buffer + swizzle(offset), static_cast<u16>(load(own)));
    }
  }
};

}  // namespace pagewarp
