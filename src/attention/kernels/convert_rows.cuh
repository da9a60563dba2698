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

/// Rows of a tile, of which this lane has every eighth from `first_row + lane % 8`. An access is
/// `rows` (a multiple of 8) below that one, at byte `lane_byte + byte`. The two share no bit, so
/// constant offsets cost at most an xor.
template <class AnyTile>
class TileRows {
 public:
  static constexpr bool kShared = true;

  PW_INLINE TileRows(AnyTile tile, int first_row)
      : first_(tile.base + (first_row * 128) + ((lane_index() & 7) * (128 + 16))) {}

  template <class T>
  [[nodiscard]] PW_INLINE T load(int rows, int lane_byte, int byte) const {
    return ptx::load_shared<T>(address(rows, lane_byte, byte));
  }

  template <class T>
  PW_INLINE void store(int rows, int lane_byte, int byte, T value) const {
    ptx::store_shared(address(rows, lane_byte, byte), value);
  }

 private:
  [[nodiscard]] PW_INLINE ptx::SharedAddress address(int rows, int lane_byte, int byte) const {
    return (first_ ^ lane_byte ^ (byte & 127)) +
           (((byte >> 7) * AnyTile::kPanelBytes) + (rows * 128));
  }

  ptx::SharedAddress first_;
};

/// The same for rows in global memory. Lane i points at row i, or holds null for zeros.
class GlobalRows {
 public:
  static constexpr bool kShared = false;

  explicit PW_INLINE GlobalRows(const u8* lane_source) {
    PW_UNROLL
    for (int i = 0; i < 4; ++i) {
      rows_[i] = ptx::shuffle(reinterpret_cast<u64>(lane_source), (8 * i) + (lane_index() & 7));
    }
  }

  template <class T>
  [[nodiscard]] PW_INLINE T load(int rows, int lane_byte, int byte) const {
    u64 row = rows_[0];
    PW_UNROLL
    for (int i = 1; i < 4; ++i) row = rows == 8 * i ? rows_[i] : row;
    return row == 0 ? T{} : ptx::load_global(reinterpret_cast<const T*>(row + lane_byte + byte));
  }

 private:
  u64 rows_[4];
};

/// What lane i knows about row i of those being converted.
struct RowFacts {
  float scale;
  int position;
};

template <class AnySide>
class Converter {
 public:
  /// Converts `kCount` rows (at most 32) into the tile. `source` is TileRows or GlobalRows.
  /// Rows are padded with zeros to a multiple of 16 elements.
  template <int kCount, class Source, class AnyTile>
  static PW_INLINE void run(const Problem& problem, Source source, RowFacts facts, AnyTile tile,
                            int first_row) {
    static_assert(kCount % 8 == 0 && kCount <= 32);
    const TileRows target(tile, first_row);
    if constexpr (AnySide::kRotated) {
      PW_NO_UNROLL
      for (int i = 0; i < kCount; i += 8) {
        const int position = ptx::shuffle(facts.position, i + (lane_index() & 7));
        rotate(problem.rope, source, target, i, scale_of(facts, i), position);
      }
    } else if constexpr (kWidensChunks && Source::kShared) {
      widen_chunks<kCount>(source, target);
    } else {
      // The compiler cannot move a load past a store, so each group is read a turn ahead.
      Units units = read(source, 0);
      PW_UNROLL
      for (int i = 0; i < kCount; i += 8) {
        const Units current = units;
        if (i + 8 < kCount) units = read(source, i + 8);
        write(target, i, current, scale_of(facts, i));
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

  static constexpr int kUnitBytes = 8 * element_bytes(kFrom);

  /// Hopper's loading warps are short of time, so they read 16 bytes at once where rows allow.
  static constexpr bool kWidensChunks = kConfig.kind == KernelKind::kWideHopper &&
                                        AnySide::kStaged && !AnySide::kScaled &&
                                        AnySide::kDim % 64 == 0;

  /// Which of the four lanes of a row this is.
  static PW_INLINE int part() { return lane_index() >> 3; }

  static PW_INLINE float scale_of(RowFacts facts, int first_lane) {
    return AnySide::kScaled ? ptx::shuffle(facts.scale, first_lane + (lane_index() & 7))
                            : AnySide::kShrink;
  }

  template <class Source>
  static PW_INLINE Units read(const Source& source, int rows) {
    Units units{};
    PW_UNROLL
    for (int j = 0; j < kLaneUnits; ++j) {
      if ((4 * j) + part() >= kUnits) break;
      units.at[j] =
          source.template load<Stored<kFrom, 8>>(rows, part() * kUnitBytes, 4 * j * kUnitBytes);
    }
    return units;
  }

  template <class Target>
  static PW_INLINE void write(const Target& target, int rows, const Units& units, float scale) {
    PW_UNROLL
    for (int j = 0; j < kLaneUnits; ++j) {
      if ((4 * j) + part() >= kPaddedUnits) break;
      target.store(rows, part() * 16, 4 * j * 16, convert(units.at[j], scale));
    }
  }

  template <int kCount, class Source, class Target>
  static PW_INLINE void widen_chunks(const Source& source, const Target& target) {
    constexpr int kAcross = AnySide::kDim / 64;
    constexpr int kChunks = kAcross * kCount / 8;
    constexpr int kAhead = lesser(is_fp8(kScoreType) ? 4 : 2, kChunks);  // As registers allow.
    const auto read_chunk = [&](int i) {
      return source.template load<Vector<u32, 4>>(8 * (i / kAcross), part() * 16,
                                                  64 * (i % kAcross));
    };
    Vector<u32, 4> chunks[kChunks];
    PW_UNROLL
    for (int i = 0; i < kAhead; ++i) chunks[i] = read_chunk(i);
    PW_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      PW_UNROLL
      for (int word = 0; word < 4; word += 2) {
        target.store(8 * (i / kAcross), part() * 32, (128 * (i % kAcross)) + (8 * word),
                     convert({{chunks[i].at[word], chunks[i].at[word + 1]}}, 1));
      }
      if (i + kAhead < kChunks) chunks[i + kAhead] = read_chunk(i + kAhead);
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
  template <class Source, class Target>
  static PW_INLINE void rotate(const RopeTurns& rope, const Source& from, const Target& to,
                               int rows, float scale, int position) {
    constexpr float kRadiansPerUnit = 6.283185307F / 4294967296.0F;
    constexpr int kHalf = AnySide::kDim / 2;
    PW_NO_UNROLL
    for (int first = 4 * part(); first < kHalf; first += 16) {
      float low[4];
      float high[4];
      to_floats<kFrom>(from.template load<Stored<kFrom, 4>>(rows, 0, first * element_bytes(kFrom)),
                       low);
      to_floats<kFrom>(
          from.template load<Stored<kFrom, 4>>(rows, 0, (kHalf + first) * element_bytes(kFrom)),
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
      to.store(rows, 0, 2 * first, from_floats<kTo>(low));
      to.store(rows, 0, 2 * (kHalf + first), from_floats<kTo>(high));
    }
    if (kUnits < kPaddedUnits && part() == 0) to.store(rows, 0, 16 * kUnits, Stored<kTo, 8>{});
  }
};

}  // namespace pagewarp::attn
