// A row of float32, fp16 or bf16 scores in global memory, at any alignment.
#pragma once

#include "device/order_key.h"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/types.h"

namespace pagewarp {

/// Places count scores from the 16-byte boundary at or before the row's start, so that a multiple
/// of 4 can be loaded as a vector. Nothing outside the row is read.
template <Element kType>
struct ScoreRow {
  static constexpr int kBytes = element_bytes(kType);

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

  /// The scores from `place`, one by one, with zeros outside the row.
  template <int kWords>
  [[nodiscard]] PW_INLINE Vector<u32, kWords> load_edge(int place) const {
    Vector<u32, kWords> words{};
    PW_UNROLL
    for (int i = 0; i < kWords * 4 / kBytes; ++i) {
      if (has(place + i)) words.at[i * kBytes / 4] |= load(place + i) << (8 * (i * kBytes % 4));
    }
    return words;
  }

  /// For a multiple of 4 whose scores are all in the row.
  [[nodiscard]] PW_INLINE Four load_four(int place) const {
    return ptx::load_global(reinterpret_cast<const Four*>(address(place)));
  }
};

}  // namespace pagewarp
