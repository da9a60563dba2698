// Copies the key and the value of each (token, head) to the token's slot of the cache.
//
// The lanes of a row load both into registers while its slot is on its way. They meet only to
// find a row's largest element, so every lane runs up to there, whether it has a row or not.
#pragma once

#include "device/convert.cuh"
#include "device/lane_reduce.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "kv_cache/kernels/problem.h"
#include "kv_cache/kernels/slot_list.cuh"

namespace pagewarp::kv_cache {

constexpr RowLanes kRow = kConfig.row_lanes();
constexpr int kSpan = kConfig.span();

/// A span of the source is loaded in pieces of at most 16 bytes.
constexpr int kPieceColumns = lesser(kSpan, 16 / element_bytes(kConfig.type));
constexpr int kPieces = kSpan / kPieceColumns;
using Piece = Stored<kConfig.type, kPieceColumns>;
using CacheSpan = Stored<kConfig.cache_type, kSpan>;

/// One lane's part of a row of `kDim` columns. Spans past the row's end are zeros.
template <int kDim>
class RowPart {
 public:
  PW_INLINE RowPart(const u8* row, int lane) : lane_(lane) {
    PW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Piece* span = reinterpret_cast<const Piece*>(row) + (span_of(step) * kPieces);
      PW_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        pieces_[step][i] = span_of(step) < kSpans ? ptx::load_global(span + i) : Piece{};
      }
    }
  }

  /// The whole warp calls it.
  [[nodiscard]] PW_INLINE float largest_magnitude() const {
    float largest = 0;
    PW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      float values[kSpan];
      widen(step, values);
      PW_UNROLL
      for (const float value : values) largest = ptx::max(largest, ptx::max(value, -value));
    }
    return reduce_lanes<kRow.lanes>(largest, Max{});
  }

  PW_INLINE void store(u8* row, float scale) const {
    PW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (span_of(step) >= kSpans) break;
      ptx::store_global(reinterpret_cast<CacheSpan*>(row) + span_of(step), stored(step, scale));
    }
  }

 private:
  static constexpr int kSpans = kDim / kSpan;
  static constexpr int kSteps = ceil_div(kSpans, kRow.lanes);

  [[nodiscard]] PW_INLINE int span_of(int step) const { return (step * kRow.lanes) + lane_; }

  PW_INLINE void widen(int step, float (&values)[kSpan]) const {
    PW_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      float part[kPieceColumns];
      to_floats<kConfig.type>(pieces_[step][i], part);
      PW_UNROLL
      for (int j = 0; j < kPieceColumns; ++j) values[(i * kPieceColumns) + j] = part[j];
    }
  }

  [[nodiscard]] PW_INLINE CacheSpan stored(int step, [[maybe_unused]] float scale) const {
    if constexpr (kConfig.quantises()) {
      float values[kSpan];
      widen(step, values);
      // A product with the reciprocal would round some ties the other way.
      PW_UNROLL
      for (float& value : values) value /= scale;
      return from_floats<kConfig.cache_type>(values);
    } else {
      return pieces_[step][0];
    }
  }

  int lane_;
  Piece pieces_[kSteps][kPieces];
};

PW_KERNEL(append_kv, RowLanes::kThreads, 1, Problem) {
  const int own_row = kRow.row_of(ptx::block_index(), ptx::thread_index());
  const int lane = kRow.lane_of(ptx::thread_index());
  const int row = lesser(own_row, args.rows - 1);
  const int token = args.heads.quotient(row);
  const int head = row - (token * args.heads.value);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const i64 slot = args.slots.of(token, LoadGlobal{});
  const RowPart<kConfig.head_dim> key(args.k.source.row(token, head), lane);
  const RowPart<kConfig.value_dim> value(args.v.source.row(token, head), lane);
  float k_scale = 1;
  float v_scale = 1;
  if constexpr (kConfig.compute_scales) {
    k_scale = fitting_scale(key.largest_magnitude(), kLargestFp8<kConfig.cache_type>);
    v_scale = fitting_scale(value.largest_magnitude(), kLargestFp8<kConfig.cache_type>);
  }

  if (own_row >= args.rows || !admit(args.slots, slot, head == 0 && lane == 0)) return;
  const Place place = args.place_of(static_cast<int>(slot), head);
  if constexpr (kConfig.compute_scales) {
    if (lane == 0) {
      ptx::store_global(reinterpret_cast<float*>(place.in(args.k.scales.entries)), k_scale);
      ptx::store_global(reinterpret_cast<float*>(place.in(args.v.scales.entries)), v_scale);
    }
  } else if constexpr (kConfig.quantises()) {
    k_scale = args.k.scales.of(place.page, place.slot, head, LoadGlobal{});
    v_scale = args.v.scales.of(place.page, place.slot, head, LoadGlobal{});
  }
  key.store(place.in(args.k.cache), k_scale);
  value.store(place.in(args.v.cache), v_scale);
}

}  // namespace pagewarp::kv_cache
