// Scales, rounds and stores finished values.
#pragma once

#include "device/ptx/atomic_max.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/span.cuh"
#include "device/types.h"
#include "layers/kernels/problem.h"
#include "layers/kernels/scales.h"
#include "layers/kernels/team.cuh"

namespace pagewarp::layers {

PW_INLINE float largest_magnitude(const SpanFloats& values, float largest = 0) {
  PW_UNROLL
  for (const float value : values) {
    if (fabsf(value) <= 0x1.FFFFFEp127F) largest = ptx::max(largest, fabsf(value));
  }
  return largest;
}

/// INT8 moves as any other type of one byte.
constexpr Element kOutType = kConfig.format == Format::kPlain  ? kConfig.type
                             : kConfig.format == Format::kE5M2 ? Element::kE5M2
                                                               : Element::kE4M3;
using OutSpan = StoredSpan<kOutType, kWeave>;

PW_INLINE OutSpan encode(const SpanFloats& values) {
  if constexpr (kConfig.format == Format::kInt8) {
    const auto pair = [&](int i) {
      return ptx::permute_bytes(ptx::bits_of(with_int8_in_low_byte(values[i])),
                                ptx::bits_of(with_int8_in_low_byte(values[i + 1])), 0x40);
    };
    OutSpan span;
    span.pieces[0].at[0] = ptx::permute_bytes(pair(0), pair(2), 0x5410);
    span.pieces[0].at[1] = ptx::permute_bytes(pair(4), pair(6), 0x5410);
    return span;
  } else {
    return OutSpan::rounded(values);
  }
}

class Output {
 public:
  PW_INLINE Output(const Problem& args, const Team& team)
      : args_(args), team_(team), row_(team.start_in(args.out, kOutType)), scale_(args.scale) {}

  [[nodiscard]] PW_INLINE u64 address_bits() const { return reinterpret_cast<u64>(row_); }

  PW_INLINE void load_given_scale() {
    if (kConfig.format == Format::kPlain || kConfig.scaling != Scaling::kGiven) return;
    if (args_.scales.data != nullptr) {
      entry_ = ptx::load_global(reinterpret_cast<const float*>(args_.scales.data));
    }
  }

  /// From the largest magnitude in each lane. The whole block calls it.
  PW_INLINE void compute_row_scale(float magnitude) {
    scale_ = scale_for(reduce_team<Reduction::kMagnitude>(magnitude, Max{}));
    if (team_.lane == 0 && team_.end > 0) ptx::store_global(scale_address(0), scale_);
  }

  /// Likewise. The scale starts as 0, and the bits of positive floats are ordered as they are.
  PW_INLINE void raise_tensor_scale(float magnitude) const {
    magnitude = kShape.teams() > 1 ? reduce_lanes<32>(magnitude, Max{})
                                   : reduce_team<Reduction::kMagnitude>(magnitude, Max{});
    if (ptx::thread_index() % greater(kShape.lanes, 32) == 0) {
      ptx::atomic_max_global(reinterpret_cast<u32*>(args_.scales.data),
                             ptx::bits_of(scale_for(magnitude)));
    }
  }

  /// The whole warp calls it.
  PW_INLINE void store(SpanFloats& values, int column) {
    if constexpr (kConfig.scaling == Scaling::kGroup) {
      scale_ = scale_for(reduce_lanes<kGroupLanes>(largest_magnitude(values), Max{}));
      if (team_.lane % kGroupLanes == 0 && column < team_.end) {
        ptx::store_global(scale_address((team_.first + column) / kGroupColumns), scale_);
      }
    }
    if constexpr (kConfig.format != Format::kPlain) divide_span(values, scale_ * entry_);
    encode(values).store(row_, column, team_.end_for(column));
  }

 private:
  [[nodiscard]] PW_INLINE float scale_for(float magnitude) const {
    const float scale = kv_cache::fitting_scale(magnitude, largest_of(kConfig.format));
    return ptx::float_from_bits(rounded_scale_bits(ptx::bits_of(scale), args_.power_of_two));
  }

  [[nodiscard]] PW_INLINE float* scale_address(int group) const {
    u8* row = args_.scales.row(team_.token, team_.head);
    return reinterpret_cast<float*>(row + (group * args_.group_stride));
  }

  const Problem& args_;
  const Team& team_;
  u8* row_;
  float scale_;
  float entry_ = 1;
};

}  // namespace pagewarp::layers
