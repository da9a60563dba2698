// Turning stored rows into operands: widening FP8, scaling by token, and rotating by position.
//
// A warp converts eight rows at a time, four lanes to a row. Adjacent lanes take different rows,
// which the swizzle spreads over all banks. Each lane writes only what it has read, so a tile of a
// 16-bit type can be converted in place.
#pragma once

#include "attention/kernels/problem.h"
#include "attention/kernels/shapes.cuh"
#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// This lane's row among the eight of a tile that start at `first_row`.
template <class AnyTile>
class TileRow {
 public:
  PW_INLINE TileRow(AnyTile tile, int first_row)
      : start_(tile.base + ((first_row + (lane_index() & 7)) * 128)) {}

  template <class T>
  [[nodiscard]] PW_INLINE T load(int byte) const {
    return ptx::load_shared<T>(address(byte));
  }

  template <class T>
  PW_INLINE void store(int byte, T value) const {
    ptx::store_shared(address(byte), value);
  }

 private:
  [[nodiscard]] PW_INLINE ptx::SharedAddress address(int byte) const {
    return start_ + ((byte >> 7) * AnyTile::kPanelBytes) +
           ((byte & 127) ^ ((lane_index() & 7) << 4));
  }

  ptx::SharedAddress start_;
};

/// This lane's row among the eight in global memory that the lanes from `first_lane` point at.
class GlobalRow {
 public:
  PW_INLINE GlobalRow(const u8* lane_source, int first_lane)
      : start_(ptx::shuffle(reinterpret_cast<u64>(lane_source), first_lane + (lane_index() & 7))) {}

  template <class T>
  [[nodiscard]] PW_INLINE T load(int byte) const {
    return start_ == 0 ? T{} : ptx::load_global(reinterpret_cast<const T*>(start_ + byte));
  }

 private:
  u64 start_;
};

/// What lane i knows about row i of those being converted.
struct RowFacts {
  float scale;
  int position;
};

template <class AnySide>
class Converter {
 public:
  /// Converts `kCount` rows (at most 32) into the tile. `source(i)` is a TileRow or GlobalRow for
  /// the rows from the i-th on. Rows are padded with zeros to a multiple of 16 elements.
  template <int kCount, class Source, class AnyTile>
  static PW_INLINE void run(const Problem& problem, Source source, RowFacts facts, AnyTile tile,
                            int first_row) {
    static_assert(kCount % 8 == 0 && kCount <= 32);
    if constexpr (AnySide::kRotated) {
      PW_NO_UNROLL
      for (int i = 0; i < kCount; i += 8) {
        const int position = ptx::shuffle(facts.position, i + (lane_index() & 7));
        rotate(problem.rope, source(i), scale_of(facts, i), position, TileRow(tile, first_row + i));
      }
    } else {
      // The compiler cannot move a load past a store, so each group is read a turn ahead.
      Units units = read(source(0));
      PW_UNROLL
      for (int i = 0; i < kCount; i += 8) {
        const Units current = units;
        if (i + 8 < kCount) units = read(source(i + 8));
        write(current, scale_of(facts, i), TileRow(tile, first_row + i));
      }
    }
  }

 private:
  static constexpr Element kFrom = AnySide::kStored;
  static constexpr Element kTo = AnySide::kOperand;
  /// A unit is eight elements.
  static constexpr int kUnits = AnySide::kDim / 8;
  static constexpr int kPaddedUnits = round_up(kUnits, 2);
  static constexpr int kLaneUnits = ceil_div(kUnits, 4);

  struct Units {
    Stored<kFrom, 8> at[kLaneUnits];
  };

  static PW_INLINE int unit_of(int j) { return (4 * j) + (lane_index() >> 3); }

  static PW_INLINE float scale_of(RowFacts facts, int first_lane) {
    return AnySide::kScaled ? ptx::shuffle(facts.scale, first_lane + (lane_index() & 7)) : 1.0F;
  }

  template <class Row>
  static PW_INLINE Units read(Row row) {
    Units units{};
    PW_UNROLL
    for (int j = 0; j < kLaneUnits; ++j) {
      if (unit_of(j) >= kUnits) break;
      units.at[j] = row.template load<Stored<kFrom, 8>>(unit_of(j) * 8 * element_bytes(kFrom));
    }
    return units;
  }

  template <class Row>
  static PW_INLINE void write(const Units& units, float scale, Row row) {
    PW_UNROLL
    for (int j = 0; j < kLaneUnits; ++j) {
      if (unit_of(j) >= kPaddedUnits) break;
      row.store(unit_of(j) * 16, convert(units.at[j], scale));
    }
  }

  static PW_INLINE Stored<kTo, 8> convert(Stored<kFrom, 8> unit, float scale) {
    if constexpr (AnySide::kScaled) {
      float values[8];
      to_floats<kFrom>(unit, values);
      PW_UNROLL
      for (float& value : values) value *= scale;
      return from_floats<kTo>(values);
    } else {
      return {{widen_pair<kFrom, kTo, 0>(unit.at[0]), widen_pair<kFrom, kTo, 1>(unit.at[0]),
               widen_pair<kFrom, kTo, 0>(unit.at[1]), widen_pair<kFrom, kTo, 1>(unit.at[1])}};
    }
  }

  /// A lane takes four elements of the row's first half, and their partners in the second.
  template <class From, class To>
  static PW_INLINE void rotate(const RopeTurns& rope, From from, float scale, int position, To to) {
    constexpr float kRadiansPerUnit = 6.283185307F / 4294967296.0F;
    constexpr int kHalf = AnySide::kDim / 2;
    PW_NO_UNROLL
    for (int first = 4 * unit_of(0); first < kHalf; first += 16) {
      float low[4];
      float high[4];
      to_floats<kFrom>(from.template load<Stored<kFrom, 4>>(first * element_bytes(kFrom)), low);
      to_floats<kFrom>(from.template load<Stored<kFrom, 4>>((kHalf + first) * element_bytes(kFrom)),
                       high);
      PW_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto phase = static_cast<int>(static_cast<u32>(position) * rope.turns[first + i]);
        const float cos = ptx::cos(static_cast<float>(phase) * kRadiansPerUnit) * scale;
        const float sin = ptx::sin(static_cast<float>(phase) * kRadiansPerUnit) * scale;
        const float turned = ptx::fma(low[i], cos, -high[i] * sin);
        high[i] = ptx::fma(high[i], cos, low[i] * sin);
        low[i] = turned;
      }
      to.store(2 * first, from_floats<kTo>(low));
      to.store(2 * (kHalf + first), from_floats<kTo>(high));
    }
    if (kUnits < kPaddedUnits && unit_of(0) == 0) to.store(16 * kUnits, Stored<kTo, 8>{});
  }
};

}  // namespace pagewarp::attn
