// The logits of a warp's 32 keys for one query row. Keys are the rows of the products, and heads
// the columns, so most of the sum over heads stays within a lane.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/ptx/wgmma_int8.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "indexer/kernels/integer_fp4.cuh"
#include "indexer/kernels/keys.cuh"
#include "indexer/kernels/queries.cuh"

namespace pagewarp::indexer {

inline constexpr Element kFp8Operand = kConfig.hopper ? Element::kE4M3 : Element::kF16;
inline constexpr Element kOperand = kFp4 ? Element::kBF16 : kFp8Operand;

/// A slab is 16 heads: eight accumulator registers of a tile.
inline constexpr int kSlabs = kHeads / 16;

template <Numbers kNumbers>
PW_INLINE Vector<float, 4> slab_weights(int token, int slab) {
  const ptx::SharedAddress first = Queries<kNumbers>::weight_address(token, 2 * lane_in_quad());
  return ptx::load_shared<Vector<float, 4>>(first + (slab * 64));
}

PW_INLINE float rectified(float dot) { return ptx::relu(dot); }
PW_INLINE float rectified(int dot) { return scaled_relu(dot); }

/// Adds the weighted relu of a slab to the sums of the tile's two rows.
template <class Dot>
PW_INLINE void add_slab(const Dot* dots, Vector<float, 4> weights, float* sums) {
  PW_UNROLL
  for (int i = 0; i < 8; ++i) {
    float& sum = sums[(i / 2) % 2];
    sum = ptx::fma(rectified(dots[i]), weights.at[(2 * (i / 4)) + (i % 2)], sum);
  }
}

/// Keys that are widened by tile come four steps at a time, each four in the same registers.
template <Numbers kNumbers, class Keys, class Dot>
PW_INLINE void start_tile(Keys& keys, int tile, int token, Dot (&dots)[kHeads / 2]) {
  constexpr int kSteps = Queries<kNumbers>::kDepthSteps;
  constexpr int kAtOnce = kConfig.widens_by_tile() ? 4 : kSteps;
  PW_UNROLL
  for (int first = 0; first < kSteps; first += kAtOnce) {
    if (first > 0) ptx::wgmma_wait<0>();
    const KeyOperand<kNumbers>& operand = keys.tile(tile);
    ptx::wgmma_fence();
    PW_UNROLL
    for (int step = first; step < first + kAtOnce; ++step) {
      const u64 queries = Queries<kNumbers>::tile(token).descriptor(step);
      if constexpr (kNumbers == Numbers::kIntegers) {
        ptx::wgmma_int8(dots, operand[step], queries, step > 0);
      } else {
        ptx::wgmma<kOperand, false>(dots, operand[step], queries, step > 0);
      }
    }
    ptx::wgmma_commit();
  }
}

/// The whole warpgroup calls it. Where registers allow, both tiles are started together, and the
/// weights are loaded once.
template <Numbers kNumbers, class Dot, class Keys>
PW_INLINE void sum_heads_hopper(Keys& keys, int token, float (&sums)[4]) {
  constexpr bool kTogether = Queries<kNumbers>::kRowBytes == kChannels && !kConfig.widens_by_tile();
  Dot dots[2][kHeads / 2];
  if constexpr (kConfig.has_integers() && kHeads == 32) {
    // Left undefined, these make ptxas 13.0 serialise the products.
    PW_UNROLL
    for (int i = 0; i < kHeads; ++i) dots[i % 2][i / 2] = 0;
  }
  start_tile<kNumbers>(keys, 0, token, dots[0]);
  if constexpr (kTogether) start_tile<kNumbers>(keys, 1, token, dots[1]);
  Vector<float, 4> weights[kSlabs];
  const auto add_tile = [&](int tile) {
    ptx::pin_registers(dots[tile]);
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (kConfig.widens_by_tile()) weights[slab] = slab_weights<kNumbers>(token, slab);
      add_slab(&dots[tile][8 * slab], weights[slab], &sums[2 * tile]);
    }
    ptx::pin_registers(sums);
  };
  if constexpr (!kConfig.widens_by_tile()) {
    PW_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) weights[slab] = slab_weights<kNumbers>(token, slab);
  }
  ptx::wgmma_wait<kTogether ? 1 : 0>();
  add_tile(0);
  if constexpr (!kTogether) start_tile<kNumbers>(keys, 1, token, dots[1]);
  ptx::wgmma_wait<0>();
  add_tile(1);
}

template <class Keys>
PW_INLINE void sum_heads_portable(Keys& keys, int token, float (&sums)[4]) {
  const int lane = lane_index();
  const ptx::SharedAddress first =
      FloatQueries::tile(token).chunk((lane & 7) + (8 * (lane >> 4)), (lane >> 3) & 1);
  PW_UNROLL
  for (int slab = 0; slab < kSlabs; ++slab) {
    float dots[2][8]{};
    PW_UNROLL
    for (int step = 0; step < FloatQueries::kDepthSteps; ++step) {
      u32 b[4];
      ptx::load_matrices(b, FloatQueries::Rows::moved(first, 16 * slab, 2 * step));
      PW_UNROLL
      for (int tile = 0; tile < 2; ++tile) {
        ptx::mma<kOperand>(&dots[tile][0], keys.tile(tile)[step], b[0], b[1]);
        ptx::mma<kOperand>(&dots[tile][4], keys.tile(tile)[step], b[2], b[3]);
      }
    }
    const Vector<float, 4> weights = slab_weights<Numbers::kFloats>(token, slab);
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
template <Numbers kNumbers, class Keys>
PW_INLINE float score(Keys& keys, int token) {
  float sums[4]{};
  if constexpr (kNumbers == Numbers::kIntegers) {
    sum_heads_hopper<kNumbers, int>(keys, token, sums);
  } else if constexpr (kConfig.hopper) {
    sum_heads_hopper<kNumbers, float>(keys, token, sums);
  } else {
    sum_heads_portable(keys, token, sums);
  }
  return trade(trade(sums[0], sums[1], 1), trade(sums[2], sums[3], 1), 2) * keys.scale;
}

}  // namespace pagewarp::indexer
