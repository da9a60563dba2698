// The logits of a warp's 32 keys for one query row. Keys are the rows of the products, and heads
// the columns, so most of the sum over heads stays within a lane.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "indexer/kernels/key_stream.cuh"
#include "indexer/kernels/queries.cuh"

namespace pagewarp::indexer {

inline constexpr Element kFp8Operand = kConfig.hopper ? Element::kE4M3 : Element::kF16;
inline constexpr Element kOperand = kFp4 ? Element::kBF16 : kFp8Operand;

/// A slab is 16 heads: eight accumulator registers of a tile.
inline constexpr int kSlabs = kHeads / 16;

PW_INLINE Vector<float, 4> slab_weights(int token, int slab) {
  return ptx::load_shared<Vector<float, 4>>(weight_address(token, 2 * lane_in_quad()) +
                                            (slab * 64));
}

/// Adds the weighted relu of a slab to the sums of the tile's two rows.
PW_INLINE void add_slab(const float* dots, Vector<float, 4> weights, float* sums) {
  PW_UNROLL
  for (int i = 0; i < 8; ++i) {
    float& sum = sums[(i / 2) % 2];
    sum = ptx::fma(ptx::relu(dots[i]), weights.at[(2 * (i / 4)) + (i % 2)], sum);
  }
}

template <Element kType>
PW_INLINE void start_tile(const KeyFragments& keys, int tile, int token,
                          float (&dots)[kHeads / 2]) {
  ptx::wgmma_fence();
  PW_UNROLL
  for (int step = 0; step < kDepthSteps; ++step) {
    ptx::wgmma<kType, false>(dots, keys.a[tile][step], query_tile(token).descriptor(step),
                             step > 0);
  }
  ptx::wgmma_commit();
}

/// The whole warpgroup calls it. Widened keys leave registers for only one accumulator.
template <Element kType>
PW_INLINE void sum_heads_hopper(const KeyFragments& keys, int token, float (&sums)[4]) {
  constexpr bool kTogether = !kConfig.widens();
  float dots[2][kHeads / 2];
  start_tile<kType>(keys, 0, token, dots[0]);
  if constexpr (kTogether) start_tile<kType>(keys, 1, token, dots[1]);
  Vector<float, 4> weights[kSlabs];
  PW_UNROLL
  for (int slab = 0; slab < kSlabs; ++slab) weights[slab] = slab_weights(token, slab);
  const auto add_tile = [&](int tile) {
    ptx::pin_registers(dots[tile]);
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      add_slab(&dots[tile][8 * slab], weights[slab], &sums[2 * tile]);
    }
    ptx::pin_registers(sums);
  };
  ptx::wgmma_wait<kTogether ? 1 : 0>();
  add_tile(0);
  if constexpr (!kTogether) start_tile<kType>(keys, 1, token, dots[1]);
  ptx::wgmma_wait<0>();
  add_tile(1);
}

template <Element kType>
PW_INLINE void sum_heads_portable(const KeyFragments& keys, int token, float (&sums)[4]) {
  const int lane = lane_index();
  const ptx::SharedAddress first =
      query_tile(token).chunk((lane & 7) + (8 * (lane >> 4)), (lane >> 3) & 1);
  PW_UNROLL
  for (int slab = 0; slab < kSlabs; ++slab) {
    float dots[2][8]{};
    PW_UNROLL
    for (int step = 0; step < kDepthSteps; ++step) {
      u32 b[4];
      ptx::load_matrices(b, QueryTile::moved(first, 16 * slab, 2 * step));
      PW_UNROLL
      for (int tile = 0; tile < 2; ++tile) {
        ptx::mma<kType>(&dots[tile][0], keys.a[tile][step], b[0], b[1]);
        ptx::mma<kType>(&dots[tile][4], keys.a[tile][step], b[2], b[3]);
      }
    }
    const Vector<float, 4> weights = slab_weights(token, slab);
    add_slab(dots[0], weights, &sums[0]);
    add_slab(dots[1], weights, &sums[2]);
  }
}

/// Lanes that differ in `bit` swap halves: each ends with the sum of both for one of the two.
PW_INLINE float trade(float low, float high, int bit) {
  const bool upper = (lane_in_quad() & bit) != 0;
  return (upper ? high : low) + ptx::shuffle_xor(upper ? low : high, bit);
}

/// The logit of `own_key`.
PW_INLINE float score(const KeyFragments& keys, int token) {
  float sums[4]{};
  if constexpr (kConfig.hopper) {
    sum_heads_hopper<kOperand>(keys, token, sums);
  } else {
    sum_heads_portable<kOperand>(keys, token, sums);
  }
  return trade(trade(sums[0], sums[1], 1), trade(sums[2], sums[3], 1), 2) * keys.scale;
}

}  // namespace pagewarp::indexer
